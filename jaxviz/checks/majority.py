"""When a tree's leaves disagree, which side is right?"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

from jaxviz.placement.info import LeafInfo
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT, OPTIMIZER

Side = TypeVar("Side", bound=Hashable)


def side_of_weights(placement: Placement, sides: Mapping[LeafInfo, Side]) -> Side:
    """The side that has most of the weights' bytes. Leaves that are not in `sides` abstain."""
    if len(set(sides.values())) == 1:
        return next(iter(sides.values()))
    voters = [
        (leaf.info, role)
        for leaf, role in zip(placement, placement.roles, strict=True)
        if leaf.info in sides
    ]
    # A batch or an optimizer's state can outweigh the model, but it is the one that should follow.
    weights = [info for info, role in voters if role not in (INPUT, OPTIMIZER)]
    members: defaultdict[Side, list[LeafInfo]] = defaultdict(list)
    for info in weights or [info for info, _ in voters]:
        members[sides[info]].append(info)

    def strength(side: Side) -> tuple[bool, int, int]:
        infos = members[side]
        # One stray table, however large, does not outvote the layers.
        has_layers = sum(len(info.shape) > 1 for info in infos) > 1
        widest = max(info.mesh.size for info in infos if info.mesh)
        return has_layers, sum(info.nbytes for info in infos), widest

    return max(members, key=strength)
