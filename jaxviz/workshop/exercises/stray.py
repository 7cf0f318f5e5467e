"""Find the stray leaf. An answer is right if the state passes its check without that leaf."""

from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxviz.checks.tree import check
from jaxviz.placement import globs
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Placement
from jaxviz.planning.plan import Plan
from jaxviz.text import count
from jaxviz.workshop.exercises import common
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require


def stray_leaf() -> Exercise:
    state = _state()
    placement = inspect(state)

    def judge(path: Any) -> Verdict:
        require(path, str, "a path as text, such as 'layers/0/up/kernel'")
        path = path.strip()
        named = [placement.leaves[index] for index in globs.matching(path, placement.paths)]
        if not named:
            hint = "No leaf has that path. The picture shows those of the first layer."
            return Verdict(False, hint, common.device_map(placement, only="layers/0"))
        picture = common.device_map(placement, only=path)
        if len(named) > 1:
            return Verdict(False, f"That names {count(len(named), 'leaf')}. Name one.", picture)
        [leaf] = named
        if check(Placement(tuple(other for other in placement if other is not leaf))).ok:
            return Verdict(True, check(placement).findings[0].message, common.device_map(placement))
        where = f"{leaf.spec} on all {len(leaf.devices)} simulated devices, as meant"
        if not leaf.committed:
            where = "on one device, but uncommitted: JAX moves it where it is needed"
        hint = f"{leaf.path} is {where}. Look for a leaf that is placed unlike its twins."
        return Verdict(False, hint, picture)

    return Exercise(judge, given=state)


def _state() -> dict[str, Any]:
    def linear(*shape: int) -> dict[str, np.ndarray]:
        return {"kernel": np.ones(shape, "float32"), "bias": np.ones(shape[1], "float32")}

    devices = common.simulated()
    layers = [{"up": linear(32, 64), "down": linear(64, 32)} for _ in range(12)]
    plan = Plan(common.MESH, {"up/kernel": P("data", "model"), "down/kernel": P("model", "data")})
    state = plan.place({"layers": layers}, devices=devices)
    victim = state["layers"][7]["down"]
    victim["bias"] = jax.device_put(victim["bias"], devices[5])
    with jax.default_device(devices[0]):
        return state | {"step": jax.numpy.zeros((), "int32")}  # It looks astray, and is harmless.
