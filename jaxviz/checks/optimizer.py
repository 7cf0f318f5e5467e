"""Optimizer state that is not placed like its parameter."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from jaxviz.checks.report import Finding
from jaxviz.placement import folding
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.moments import Owners, is_moment
from jaxviz.placement.records import Placement
from jaxviz.text import count, listed, size


def findings(placement: Placement, owned: Owners) -> Iterator[Finding]:
    is_worse = cache(_is_worse)
    pairs = defaultdict(list)
    for path, candidates in owned.items():
        moment = placement[path]
        parameters = [leaf for leaf in candidates if leaf.shape == moment.shape]
        if is_moment(moment.info, parameters) and all(
            is_worse(moment.info, parameter.info) for parameter in parameters
        ):
            pairs[moment.info.place_text].append((moment, parameters[0]))
    for where, leaves in pairs.items():
        wasted = sum(
            max(0, moment.shard_bytes - moment.info.bytes_of(math.prod(p.info.shard_shape)))
            for moment, p in leaves
        )
        specs = {parameter.path: parameter.info.place_text for _, parameter in leaves}
        named = []
        for spec in dict.fromkeys(specs.values()):
            labels = folding.labels([path for path in specs if specs[path] == spec])
            named += [f"{label} is {spec}" for label in labels]
        cost = f"That wastes {size(wasted)} on each device that holds them."
        yield Finding(
            "optimizer-mismatch",
            "warning",
            tuple(moment.path for moment, _ in leaves),
            f"The optimizer state of {count(len(specs), 'parameter')} is {where}, but "
            f"{listed(named)}. {cost if wasted else 'It must be copied before it can be used.'}",
            "jit does not pass shardings on to zeros. Call optimizer.init(params) outside jit, or "
            "give it the parameters' shardings: jax.jit(optimizer.init, out_shardings=...).",
        )


def _is_worse(moment: LeafInfo, parameter: LeafInfo) -> bool:
    """A moment that is split finer than its parameter, or offloaded, is taken as deliberate."""
    if not (moment.holder and parameter.holder) or moment.memory != "device":
        return False
    if moment.holder.planned != parameter.holder.planned:
        return False
    fewer_devices = moment.holder.size < parameter.holder.size
    return fewer_devices or math.prod(moment.shard_shape) > math.prod(parameter.shard_shape)
