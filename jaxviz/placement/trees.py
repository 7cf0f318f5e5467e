"""Taking any tree apart into named leaves, and putting it together again."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxviz import _limits
from jaxviz.placement.specs import Entries, Entry, entry_of, partitions

LONE_LEAF = "array"


class Item(NamedTuple):
    path: str
    value: Any
    annotation: Entries | None
    in_equinox: bool


def flatten(tree: Any) -> tuple[list[Item], Callable[[Sequence[Any]], Any]]:
    """The leaves of `tree`, and a function that builds a like container around new values."""
    # nnx objects may share or cycle, which pytree flattening cannot follow, so their
    # state stands in for them. They are split together to keep ties between them.
    graph_types = _loaded(("flax.nnx", "Pytree"))
    outer_structure: Any
    outer, outer_structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, graph_types))
    _require_few(len(outer))
    graphs = {i: node for i, node in enumerate(outer) if isinstance(node, graph_types)}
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
    _limits.require(leaves, _limits.LEAVES, "leaves", "Pass a part of the tree.")


def _loaded(*names: tuple[str, str]) -> tuple[type, ...]:
    """Classes of optional libraries: a tree cannot hold one that was never imported."""
    return tuple(
        getattr(sys.modules[module], name) for module, name in names if module in sys.modules
    )


def _walk(tree: Any) -> Iterator[Item]:
    boxes = _loaded(("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))
    equinox = _loaded(("equinox", "Module"))

    def visit(node: Any, above: tuple, names: Entries | None, in_equinox: bool) -> Iterator[Item]:
        is_box = isinstance(node, boxes)
        names = _annotation(node) if is_box else names
        in_equinox = in_equinox or isinstance(node, equinox)
        stops = boxes if in_equinox else boxes + equinox

        def is_nested(child: Any) -> bool:
            # isinstance would go through Flax's metaclass, at five times the cost.
            return child is not node and issubclass(type(child), stops)

        children, _ = jax.tree.flatten_with_path(node, is_leaf=is_nested)
        for keys, child in children:
            path = above + (keys[1:] if is_box else keys)
            if is_nested(child):
                yield from visit(child, path, names, in_equinox)
            else:
                text = jax.tree_util.keystr(path, simple=True, separator="/")
                yield Item(text or LONE_LEAF, child, names, in_equinox)

    return visit(tree, (), None, False)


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
