"""Match a target layout. An answer is right if every device gets the target's tile."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxviz.figures.side_by_side import Panel
from jaxviz.placement.records import Leaf
from jaxviz.planning.plan import Plan
from jaxviz.text import count
from jaxviz.workshop.exercises import common
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require

_ARRAY = jax.ShapeDtypeStruct((16, 16), "float32")


def rows() -> Exercise:
    return _on_the_usual_mesh(P("data", None))


def two_axes() -> Exercise:
    return _on_the_usual_mesh(P(None, ("model", "data")))


def own_mesh() -> Exercise:
    target = _target({"a": 2, "b": 2, "c": 2}, P("c", "a"))
    return Exercise(
        lambda mesh, spec: _judge(target, mesh, spec), picture=common.side_by_side(target)
    )


def _on_the_usual_mesh(wanted: P) -> Exercise:
    target = _target(common.MESH, wanted)
    return Exercise(
        lambda spec: _judge(target, common.MESH, spec), picture=common.side_by_side(target)
    )


def _target(mesh: Mapping[str, int], spec: P) -> Panel:
    [leaf] = Plan(mesh, {"*": spec}).preview(_ARRAY)
    return Panel(leaf, "Target", leaf.info.type_text)


def _judge(target: Panel, mesh: Any, spec: Any) -> Verdict:
    require(spec, P, "a PartitionSpec, such as P(None, 'model')")
    [leaf] = common.plan_on(common.DEVICES, mesh, {"*": spec}).preview(_ARRAY)
    mine = Panel(leaf, "Yours", f"{spec} on {dict(mesh)}")
    if leaf.status != "placed":
        return Verdict(False, leaf.note, common.side_by_side(target, mine))
    pairs = enumerate(zip(_tiles(target.leaf), _tiles(leaf), strict=True))
    wrong = [device for device, (wanted, got) in pairs if wanted != got]
    hint = _hint(target.leaf, leaf, wrong[0]) if wrong else "Every device has the target's tile."
    return Verdict(not wrong, hint, common.side_by_side(target, mine._replace(marked=wrong)))


def _tiles(leaf: Leaf) -> list[str]:
    """Each device's tile, written as an index."""

    def span(part: slice, length: int) -> str:
        return "{}:{}".format(*part.indices(length))

    return [f"[{', '.join(map(span, leaf.index(d), leaf.shape))}]" for d in leaf.devices]


def _hint(target: Leaf, leaf: Leaf, device: int) -> str:
    counts = zip(target.info.shard_counts, leaf.info.shard_counts, strict=True)
    for dimension, (wanted, got) in enumerate(counts):
        if wanted != got:
            return (
                f"The target has {count(wanted, 'tile')} {('down', 'across')[dimension]} "
                f"(dimension {dimension}), and yours has {got}. A dimension has as many tiles as "
                f"the sizes of the axes in entry {dimension} of the spec multiply to."
            )
    return (
        f"The tiles have the right shape, but device {device} holds {_tiles(leaf)[device]} and "
        f"should hold {_tiles(target)[device]}. Order matters: device numbers change fastest "
        "along the mesh's last axis, and tiles along the last axis of a spec's entry."
    )
