"""Match a target layout. An answer is right if every device gets the target's shard."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxviz.figures.side_by_side import Panel
from jaxviz.placement.records import Leaf
from jaxviz.planning.plan import Plan
from jaxviz.text import count
from jaxviz.workshop.exercises import common
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require

_SIDE = 16
_ARRAY = jax.ShapeDtypeStruct((_SIDE, _SIDE), "float32")


def own_mesh() -> Exercise:
    target = _target({"a": 2, "b": 2, "c": 2}, P("c", "a"))
    return Exercise(partial(_judge, target), picture=common.side_by_side(target))


def on_the_usual_mesh(wanted: P) -> Exercise:
    target = _target(common.MESH, wanted)
    return Exercise(partial(_judge, target, common.MESH), picture=common.side_by_side(target))


def _target(mesh: Mapping[str, int], spec: P) -> Panel:
    [leaf] = Plan(mesh, {"*": spec}).preview(_ARRAY)
    return Panel(leaf, "Target", leaf.info.type_text)


def _judge(target: Panel, mesh: Any, spec: Any) -> Verdict:
    require(spec, P, "a PartitionSpec, such as P(None, 'model')")
    [leaf] = common.plan_on(common.DEVICES, mesh, {"*": spec}).preview(_ARRAY)
    mine = Panel(leaf, "Yours", f"{spec} on {dict(mesh)}")
    if leaf.status != "placed":
        return Verdict(False, leaf.note, common.side_by_side(target, mine))
    wanted, got = _shards(target.leaf), _shards(leaf)
    wrong = [device for device in range(common.DEVICES) if wanted[device] != got[device]]
    picture = common.side_by_side(target, mine._replace(marked=wrong))
    if not wrong:
        return Verdict(True, "Every device has the target's shard.", picture)
    for dimension, direction in enumerate(("down", "across")):
        needed, made = target.leaf.info.shard_counts[dimension], leaf.info.shard_counts[dimension]
        if needed != made:
            hint = (
                f"The target has {count(needed, 'shard')} {direction} (dimension {dimension}), and "
                f"yours has {made}. To count a dimension's shards, multiply the sizes of the axes "
                f"in entry {dimension} of the spec."
            )
            return Verdict(False, hint, picture)
    hint = (
        f"The shards have the right shape, but device {wrong[0]} holds {got[wrong[0]]} and should "
        f"hold {wanted[wrong[0]]}. Order matters. Device numbers change fastest along the mesh's "
        "last axis, and shards change fastest along the last axis in a spec's entry."
    )
    return Verdict(False, hint, picture)


def _shards(leaf: Leaf) -> list[str]:
    """Each device's shard, written as an index."""
    indices, index = map(leaf.index, leaf.devices), "[{0[0]}:{0[1]}, {1[0]}:{1[1]}]"
    return [index.format(rows.indices(_SIDE), columns.indices(_SIDE)) for rows, columns in indices]
