"""Taking any tree apart into named leaves, and putting it together again."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import jax

from jaxviz import limits
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import names_optimizer
from jaxviz.placement.specs import Entries, Entry, entry_of, partitions

LONE_LEAF = "array"


class LeafContext(NamedTuple):
    """What the containers around a leaf say about it."""

    annotation: Entries | None = None
    eager: bool = False
    optimizer: bool = False
    equinox: bool = False


class TreeLeaf(NamedTuple):
    """A leaf's value with its path, its context, and the Flax box that holds it, if any."""

    path: str
    value: Any
    context: LeafContext
    box: Any


def flatten(tree: Any) -> tuple[list[TreeLeaf], Callable[[Sequence[Any]], Any]]:
    """The leaves of `tree`, and a function that builds a like container around new values."""
    # nnx objects may share parts or form cycles, which JAX cannot flatten. So their state stands
    # in for them. They are split together, to keep the ties between them.
    outer, outer_structure = shallow_flatten(tree)
    if any(isinstance(node, Placement) for node in outer):  # Such as a checkpoint beside a batch.
        by_path = (x.by_path if isinstance(x, Placement) else x for x in outer)
        return flatten(outer_structure.unflatten(by_path))
    graphs = {i: node for i, node in enumerate(outer) if _is_graph(node.__class__)}
    if graphs:
        nnx = sys.modules["flax.nnx"]
        try:
            graph_structure, state = nnx.split(graphs)
        except RecursionError:
            raise _too_deep("an nnx object") from None
        states = {i: state.get(i, {}) for i in graphs}
        tree = outer_structure.unflatten([states.get(i, x) for i, x in enumerate(outer)])
        shallow_flatten(tree)  # The states count towards the limits too.

    items = _with_unique_paths(list(_walk(tree)))

    def rebuild(values: Sequence[Any]) -> Any:
        rebuilt = jax.tree.unflatten(jax.tree.structure(tree), map(_reboxed, items, values))
        if not graphs:
            return rebuilt
        parts = outer_structure.flatten_up_to(rebuilt)
        merged = nnx.merge(graph_structure, nnx.State({i: parts[i] for i in graphs}))
        return outer_structure.unflatten([merged.get(i, x) for i, x in enumerate(parts)])

    return items, rebuild


def _is_opaque(box: Any) -> bool:
    """Under `nnx.var_defaults(hijax=True)` a variable is a leaf, so JAX cannot look inside it."""
    return type(box).__name__ == "HijaxVariable"


def _reboxed(item: TreeLeaf, value: Any) -> Any:
    if not _is_opaque(item.box):
        return value
    plain = jax.tree.map(lambda _: value, item.box.copy(hijax=False))
    return plain.copy(hijax=True) if isinstance(value, jax.Array) else plain


def nested(values: Mapping[str, Any]) -> Any:
    """Nested dicts that have these values at their paths."""
    if list(values) == [LONE_LEAF]:
        return values[LONE_LEAF]
    root: dict[str, Any] = {}
    for path, value in values.items():
        *folders, name = path.split("/")
        if clashes := [x for x in accumulate(folders, "{}/{}".format) if x in values]:
            raise ValueError(
                f"{clashes[0]!r} and {path!r} cannot both be paths of nested dicts. "
                "Pass the tree itself, not its Placement."
            )
        node = root
        for folder in folders:
            node = node.setdefault(folder, {})
        node[name] = value
    return root


def shallow_flatten(tree: Any) -> tuple[list[Any], Any]:
    """Like `jax.tree.flatten`, with nnx objects as leaves, and refusing a tree past the limits.

    Call this before JAX walks a user's tree. When JAX's own walk overflows the stack, every later
    call in the process raises RecursionError too.
    """
    overflows = []

    def is_leaf(keys: tuple, node: Any) -> bool:
        if len(keys) > limits.DEPTH:
            overflows.append(keys)
        return bool(overflows) or _is_graph(node.__class__)

    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf, is_leaf_takes_path=True)
    if overflows:
        raise _too_deep(f"{_path_text(overflows[0][:6])}/…")
    limits.require(len(leaves), limits.LEAVES, "leaves", "Pass a part of the tree.")
    return [leaf for _, leaf in leaves], structure


def _too_deep(where: str) -> ValueError:
    return ValueError(
        f"The tree contains itself, or is nested past the limit of {limits.DEPTH} levels, "
        f"at {where}. Remove the reference that leads back, or pass a part of the tree."
    )


def _path_text(keys: tuple) -> str:
    return "/".join(map(_key_text, keys)) or LONE_LEAF


def _key_text(key: Any) -> str:
    if type(key) is jax.tree_util.DictKey:  # Most keys are, and keystr takes three times as long.
        return str(key.key)
    return jax.tree_util.keystr((key,), simple=True)


def _loaded(*names: tuple[str, str]) -> tuple[type, ...]:
    """Classes of optional libraries: a tree cannot hold one that was never imported."""
    return tuple(
        getattr(sys.modules[module], name)
        for module, name in names
        if hasattr(sys.modules.get(module), name)
    )


def graph_types() -> tuple[type, ...]:
    """The classes of nnx objects, which are read through their state."""
    return _loaded(("flax.nnx", "Pytree"))


@lru_cache(maxsize=256)  # Flax's metaclasses make isinstance slow.
def _is_graph(kind: type) -> bool:
    return issubclass(kind, graph_types())


def box_types() -> tuple[type, ...]:
    """The classes in which Flax wraps an array with its metadata."""
    return _loaded(
        ("flax.nnx", "Variable"),
        # Flax does not export this one. It is named here, since reading a tree must not need
        # `_jax_internals`. If it moves, only such variables go unread.
        ("flax.nnx.variablelib", "HijaxVariable"),
        ("flax.core.meta", "AxisMetadata"),
    )


def _walk(tree: Any) -> Iterator[TreeLeaf]:
    boxes, equinox = box_types(), _loaded(("equinox", "Module"))
    nnx_optimizer = _loaded(("flax.nnx", "OptState"))

    def is_optimizer(kind: type) -> bool:
        return kind.__module__.startswith("optax.") or issubclass(kind, nnx_optimizer)

    @cache  # Flax's metaclasses make isinstance slow.
    def gives_context(kind: type) -> bool:
        return issubclass(kind, boxes + equinox) or is_optimizer(kind)

    def visit(node: Any, above: tuple, context: LeafContext) -> Iterator[TreeLeaf]:
        box = node if isinstance(node, boxes) else None
        if _is_opaque(box):
            node = node.copy(hijax=False)
        if box is not None:
            eager = hasattr(node, "get_metadata") and bool(_metadata(node).get("eager_sharding"))
            context = context._replace(annotation=_annotation(node), eager=eager)
        context = context._replace(
            optimizer=context.optimizer or is_optimizer(type(node)),
            equinox=context.equinox or isinstance(node, equinox),
        )
        by_name = context._replace(optimizer=True)

        def is_nested(child: Any) -> bool:
            kind: type = type(child)
            return child is not node and gives_context(kind)

        children, _ = jax.tree.flatten_with_path(node, is_leaf=is_nested)
        for keys, child in children:
            path = above + (keys if box is None else keys[1:])
            if is_nested(child):
                yield from visit(child, path, context)
            else:
                text = _path_text(path)
                is_named = names_optimizer(text)
                yield TreeLeaf(text, child, by_name if is_named else context, box)

    return visit(tree, (), LeafContext())


def _metadata(box: Any) -> dict[str, Any]:
    """That of an nnx variable, or of the box that `nnx.bridge.to_linen` makes of one."""
    return box.get_metadata() if hasattr(box, "get_metadata") else getattr(box, "metadata", {})


def _annotation(box: Any) -> Entries | None:
    """A Flax box's axis names, mapped through any logical rules that the box carries."""
    if metadata := _metadata(box):
        names = metadata.get("out_sharding")
        names = getattr(names, "sharding", names)  # A Format holds a sharding, which holds a spec.
        names = getattr(names, "spec", names)
        if names is not None and (rules := dict(metadata.get("sharding_rules") or ())):
            names = [rules.get(name, name) for name in partitions(names)]
    else:
        names = getattr(box, "names", None)
        if getattr(box, "rules", None):
            names = sys.modules["flax.linen"].logical_to_mesh_axes(names, box.rules)
    return None if names is None else plain_entries(names)


def plain_entries(spec: Any) -> Entries:
    """A spec's entries as strings, with an unconstrained dimension left whole."""
    return tuple(map(_plain_entry, partitions((spec,) if isinstance(spec, str) else spec)))


def _plain_entry(entry: Any) -> Entry:
    if entry is None or entry is jax.sharding.PartitionSpec.UNCONSTRAINED:
        return None
    return entry_of(map(str, entry)) if isinstance(entry, tuple | list) else str(entry)


def _with_unique_paths(items: list[TreeLeaf]) -> list[TreeLeaf]:
    """Keys such as "a/b" can collide with nesting; each later path gains a prime."""
    seen: set[str] = set()
    for index, item in enumerate(items):
        while item.path in seen:
            item = items[index] = item._replace(path=item.path + "′")
        seen.add(item.path)
    return items
