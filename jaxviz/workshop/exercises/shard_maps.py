"""Write what each device does in a `shard_map`. An answer is run, and its mistake named."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxviz.checks.function import check_function
from jaxviz.checks.report import Report
from jaxviz.placement.records import Leaf
from jaxviz.planning.plan import Plan
from jaxviz.text import size
from jaxviz.workshop.exercises import exercise
from jaxviz.workshop.exercises.exercise import MESH, Exercise, Verdict, WrongAnswer, require

Arrays = dict[str, np.ndarray]
_OnEachDevice = Callable[..., np.ndarray]  # Gives every device's result, indexed by (data, model).
_MEAN_SPECS = {"loss": P("data", None), "mask": P("data", None)}
_MLP_SPECS = {"x": P("data", None), "up": P(None, "model"), "down": P("model", None)}
_ROWS, _WIDTH, _HIDDEN = 64, 64, 512
# Twice what one all-reduce of the result moves, so that other ways to add it up pass too.
TRAFFIC = 8 * 2**10
_SEEDS = (0, 1)  # Two, so that a number copied from a hint does not pass.


def masked_mean() -> Exercise:
    exercise.simulated()
    return Exercise(_judge_mean, picture=_inputs_picture(_batch(0), _MEAN_SPECS))


def _batch(seed: int) -> Arrays:
    """Sequences get longer down the batch, so devices count different numbers of tokens."""
    loss = np.random.default_rng(seed).uniform(0, 4, (8, 16)) + np.arange(8)[:, None]
    # Not half padding, or counting the padding would look like counting twice.
    mask = np.arange(16) < np.array([1 + seed, 3, 6, 9, 11, 13, 15, 16])[:, None]
    return {"loss": loss.astype("float32"), "mask": mask.astype("float32")}


def _judge_mean(fn: Any) -> Verdict:
    def right(loss: Any, mask: Any) -> Any:
        return jnp.full(tuple(exercise.MESH.values()), (loss * mask).sum() / mask.sum())

    # Every device's result is kept, so that the picture is of the mesh.
    mapped = _mapped(fn, _MEAN_SPECS, P(*exercise.MESH), ())
    for arrays in map(_batch, _SEEDS):
        if not (report := _compare(mapped, right, arrays, _MEAN_SPECS)).ok:
            hint = _mistake(_mistake_in_mean, fn, arrays, _MEAN_SPECS) or report.findings[0].message
            where = "The picture has a cell for each device: 'data' down, 'model' across."
            return Verdict(False, f"{hint} {where}", report.figure())
    return Verdict(True, "Every simulated device has the mean of the whole batch.")


def all_gather() -> Exercise:
    exercise.simulated()
    return Exercise(_judge_mlp, picture=_inputs_picture(_mlp_inputs(0), _MLP_SPECS))


def _mlp_inputs(seed: int) -> Arrays:
    random = np.random.default_rng(seed)
    shapes = {"x": (_ROWS, _WIDTH), "up": (_WIDTH, _HIDDEN), "down": (_HIDDEN, _WIDTH)}
    return {name: random.standard_normal(shape, "float32") / 4 for name, shape in shapes.items()}


def _judge_mlp(fn: Any) -> Verdict:
    def right(x: Any, up: Any, down: Any) -> Any:
        return jax.nn.relu(x @ up) @ down

    mapped = _mapped(fn, _MLP_SPECS, P("data", None), (_ROWS // exercise.MESH["data"], _WIDTH))
    for arrays in map(_mlp_inputs, _SEEDS):
        if not (report := _compare(mapped, right, arrays, _MLP_SPECS)).ok:
            otherwise = f"That is not what the slow function computes. {report.findings[0].message}"
            hint = _mistake(_mistake_in_mlp, fn, arrays, _MLP_SPECS) or otherwise
            return Verdict(False, hint, report.figure())

    def step(x: Any, up: Any, down: Any) -> Any:  # Rules go by these names.
        return mapped(x, up, down)

    run = exercise.dry_run(step, *_mlp_inputs(0).values(), plan=Plan(exercise.MESH, _MLP_SPECS))
    assert run.traffic_bytes is not None  # `exercise.dry_run` refuses such an answer.
    moved = f"a device moves {size(run.traffic_bytes)}, by the CPU compiler's count"
    picture = run.figure("sources")
    if gathers := [c for c in run.collectives if c.kind == "all-gather"]:
        hint = f"The values are right, but an all-gather of {size(gathers[0].bytes)} is left."
        return Verdict(False, f"{hint} What can a device compute from its own shards?", picture)
    if run.traffic_bytes > TRAFFIC:
        hint = f"The values are right, but {moved}. The budget is {size(TRAFFIC)}."
        return Verdict(False, f"{hint} Communicate where the arrays are smallest.", picture)
    return Verdict(True, f"The values are right on simulated devices, and {moved}.", picture)


def _mapped(fn: Any, specs: Mapping[str, P], out_spec: P, shape: tuple[int, ...]) -> Any:
    """`fn` on every device, where it must return an array of `shape`."""
    require(fn, Callable, f"a function of ({', '.join(specs)}), without calling it")

    def body(*shards: Any) -> Any:
        try:
            result = fn(*shards)
        except NameError as error:
            if unknown := re.search(r"unbound axis name: (\w+)", str(error)):
                hint = f"There is no mesh axis {unknown[1]!r}. The axes are 'data' and 'model'."
                raise WrongAnswer(hint) from error
            raise
        except TypeError as error:
            if "contracting dimensions" not in str(error):
                raise
            given = ", ".join(f"{name} {x.shape}" for name, x in zip(specs, shards, strict=True))
            hint = f"The shapes in a matmul do not match. A device is given {given}."
            raise WrongAnswer(f"{hint} Is an all-gather left on one of them?") from error
        if not isinstance(result, jax.Array | np.ndarray | np.generic | float | int):
            raise WrongAnswer(f"The function must return an array, not {type(result).__name__}.")
        if (got := jnp.shape(result)) != shape:
            raise WrongAnswer(f"A device's result must have shape {shape}, not {got}.")
        return jnp.array(result, ndmin=2)

    # JAX's own check would turn a missing psum into an error, where wrong values teach more.
    in_specs = tuple(specs.values())
    return jax.jit(jax.shard_map(body, in_specs=in_specs, out_specs=out_spec, check_vma=False))


def _compare(
    fn: Callable[..., Any], reference: Callable[..., Any], arrays: Arrays, specs: Mapping[str, P]
) -> Report:
    placed = Plan(exercise.MESH, specs).place(arrays, devices=exercise.simulated())
    arguments = (placed[name] for name in specs)
    return check_function(fn, *arguments, reference=reference, rtol=1e-4, atol=1e-4)


def _mistake(
    name_it: Callable[..., str | None], fn: Any, arrays: Arrays, specs: Mapping[str, P]
) -> str | None:
    """What `name_it` makes of every device's result, and of the axes that `fn` names.

    None if the mistake is not recognised.
    """
    in_specs, every_device = tuple(specs.values()), P(*exercise.MESH)
    mesh = Mesh(
        np.reshape(exercise.simulated(), tuple(exercise.MESH.values())), tuple(exercise.MESH)
    )
    shards = [jax.ShapeDtypeStruct(x.shard_shape, x.dtype) for x in _previews(arrays, specs)]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=every_device, check_vma=False)
    def run(*shards: Any) -> Any:
        return jnp.asarray(fn(*shards))[None, None]

    axes = []
    for axis in exercise.MESH:
        others = [pair for pair in exercise.MESH.items() if pair[0] != axis]
        try:
            jax.make_jaxpr(fn, axis_env=others)(*shards)
        except NameError:  # It cannot do without this axis.
            axes.append(axis)
    return name_it(lambda *values: np.asarray(run(*values)), axes, *arrays.values())


def _previews(arrays: Arrays, specs: Mapping[str, P]) -> list[Leaf]:
    placement = Plan(exercise.MESH, specs).preview(arrays)
    return [placement[name] for name in specs]


def _inputs_picture(arrays: Arrays, specs: Mapping[str, P]) -> Any:
    return exercise.side_by_side(*map(exercise.described, _previews(arrays, specs)))


def _mistake_in_mean(
    run: _OnEachDevice, axes: Collection[str], loss: np.ndarray, mask: np.ndarray
) -> str | None:
    got = run(loss, mask)
    if not np.allclose(run(loss + 100 * (1 - mask), mask), got, equal_nan=True):
        return "The loss on the padding reaches your result. Multiply the loss by the mask."
    if "model" in axes and "data" not in axes:
        return (
            "'model' is the wrong axis: devices along it hold copies of the same rows. "
            "The other rows are along 'data'."
        )
    # A row for each device along 'data'.
    sums = (loss * mask).reshape(MESH["data"], -1).sum(axis=1, keepdims=True)
    counts = mask.reshape(MESH["data"], -1).sum(axis=1, keepdims=True)
    right, means = sums.sum() / counts.sum(), sums / counts
    padding = "You divide by a count that includes the padding. The mask's sum counts the tokens."
    mixed = "You mix psum and pmean. Use the same one for the losses and for the counts."
    per_row = sums.sum() / len(loss)
    slips = [
        ("Each device has the mean of its own rows only. They must exchange something.", means),
        ("That is the mean of the devices' means, but their token counts differ.", means.mean()),
        ("That is the sum of the devices' means. Add up first, and divide last.", means.sum()),
        (padding, sums.sum() / loss.size),
        (padding, sums.sum() / loss.size * MESH["data"]),
        (padding, sums / loss.size * MESH["data"]),
        ("That is the total loss. Divide it by the number of tokens.", sums.sum()),
        ("That divides by the number of rows. The mask's sum counts the tokens.", per_row),
        ("You divide by one device's tokens. Add up the counts too.", sums.sum() / counts),
        ("You add up the counts, but not the losses. Add up both.", sums / counts.sum()),
        (mixed, right * MESH["data"]),
        (mixed, right / MESH["data"]),
    ]
    if "model" in axes:
        twice = "Devices along 'model' hold copies, so a sum over 'model' counts everything twice."
        for values in [right, *(values for _, values in slips)]:
            slips += [(twice, values * MESH["model"]), (twice, values / MESH["model"])]
    return next((hint for hint, values in slips if _matches(got, values)), None)


def _mistake_in_mlp(
    run: _OnEachDevice, axes: Collection[str], x: np.ndarray, up: np.ndarray, down: np.ndarray
) -> str | None:
    if "data" in axes:
        return (
            "'data' is the wrong axis: devices along it work on different rows of x, which must "
            "not be mixed. The weights are split along 'model'."
        )
    got = run(x, up, down)
    if not _matches(got, got[:, :1]):
        if "model" in axes:
            return "Devices along 'model' still disagree. Combine their results after both matmuls."
        return "Devices along 'model' disagree: each has only its own part of the result."
    x = x.reshape(MESH["data"], 1, -1, x.shape[-1])
    right = np.maximum(x @ up, 0) @ down
    slips = {
        "That averages the devices' parts. They must be added up.": right / MESH["model"],
        "That adds up along 'model' what was already the whole result.": right * MESH["model"],
        "That is not what the slow function computes: the relu is missing.": x @ up @ down,
        "The relu belongs between the two matmuls.": np.maximum(x @ up @ down, 0),
    }
    return next((hint for hint, values in slips.items() if _matches(got, values)), None)


def _matches(got: np.ndarray, values: Any) -> bool:
    return np.allclose(got, values, rtol=1e-3, atol=1e-3, equal_nan=True)
