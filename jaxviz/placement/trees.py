"""Taking any tree apart into named leaves, and putting it together again."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax

from jaxviz import limits
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import names_optimizer
from jaxviz.placement.specs import Entries, Entry, entry_of, partitions

LONE_LEAF = "array"


class Context(NamedTuple):
    """What the containers around a leaf say about it."""

    annotation: Entries | None = None
    eager: bool = False
    optimizer: bool = False
    equinox: bool = False


class Item(NamedTuple):
    path: str
    value: Any
    context: Context
    box: Any


def flatten(tree: Any) -> tuple[list[Item], Callable[[Sequence[Any]], Any]]:
    """The leaves of `tree`, and a function that builds a like container around new values."""
    # nnx objects may share or cycle, which pytree flattening cannot follow, so their
    # state stands in for them. They are split together to keep ties between them.
    kinds = graph_types()
    outer_structure: Any
    outer, outer_structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, kinds))
    _require_few(len(outer))
    if any(isinstance(node, Placement) for node in outer):  # Such as a checkpoint beside a batch.
        by_path = (x.by_path if isinstance(x, Placement) else x for x in outer)
        return flatten(outer_structure.unflatten(by_path))
    graphs = {i: node for i, node in enumerate(outer) if isinstance(node, kinds)}
    if graphs:
        nnx = sys.modules["flax.nnx"]
        graph_structure, state = nnx.split(graphs)
        states = {i: state.get(i, {}) for i in graphs}
        tree = outer_structure.unflatten([states.get(i, x) for i, x in enumerate(outer)])

    def rebuild(values: Sequence[Any]) -> Any:
        rebuilt = jax.tree.unflatten(jax.tree.structure(tree), values)
        if not graphs:
            return rebuilt
        parts = outer_structure.flatten_up_to(rebuilt)
        merged = nnx.merge(graph_structure, nnx.State({i: parts[i] for i in graphs}))
        return outer_structure.unflatten([merged.get(i, x) for i, x in enumerate(parts)])

    items = list(_walk(tree))
    _require_few(len(items))
    return _with_unique_paths(items), rebuild


def _require_few(leaves: int) -> None:
    limits.require(leaves, limits.LEAVES, "leaves", "Pass a part of the tree.")


def _loaded(*names: tuple[str, str]) -> tuple[type, ...]:
    """Classes of optional libraries: a tree cannot hold one that was never imported."""
    return tuple(
        getattr(sys.modules[module], name) for module, name in names if module in sys.modules
    )


def graph_types() -> tuple[type, ...]:
    return _loaded(("flax.nnx", "Pytree"))


def box_types() -> tuple[type, ...]:
    return _loaded(("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))


def _walk(tree: Any) -> Iterator[Item]:
    boxes, equinox = box_types(), _loaded(("equinox", "Module"))
    nnx_optimizer = _loaded(("flax.nnx", "OptState"))

    def is_optimizer(kind: type) -> bool:
        return kind.__module__.startswith("optax.") or issubclass(kind, nnx_optimizer)

    @cache  # Flax's metaclasses make isinstance slow.
    def gives_context(kind: type) -> bool:
        return issubclass(kind, boxes + equinox) or is_optimizer(kind)

    def visit(node: Any, above: tuple, context: Context) -> Iterator[Item]:
        if is_box := isinstance(node, boxes):
            eager = hasattr(node, "get_metadata") and node.get_metadata().get("eager_sharding")
            context = context._replace(annotation=_annotation(node), eager=bool(eager))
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
            path = above + (keys[1:] if is_box else keys)
            if is_nested(child):
                yield from visit(child, path, context)
            else:
                text = jax.tree_util.keystr(path, simple=True, separator="/") or LONE_LEAF
                is_named = names_optimizer(text)
                yield Item(text, child, by_name if is_named else context, node if is_box else None)

    return visit(tree, (), Context())


def _annotation(box: Any) -> Entries | None:
    """A Flax box's axis names, mapped through any logical rules that the box carries."""
    if hasattr(box, "get_metadata"):
        metadata = box.get_metadata()
        names = metadata.get("out_sharding")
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


def _with_unique_paths(items: list[Item]) -> list[Item]:
    """Keys such as "a/b" can collide with nesting; each later path gains a prime."""
    seen: set[str] = set()
    for index, item in enumerate(items):
        while item.path in seen:
            item = items[index] = item._replace(path=item.path + "′")
        seen.add(item.path)
    return items
