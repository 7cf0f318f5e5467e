"""Exercises on what goes to which device. None of them compiles anything.

Match a layout, predict bytes, find a stray leaf, repair specs, and give a job's tasks their GPUs.
"""

import math
import re
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxviz.checks.specs import check_specs
from jaxviz.checks.tree import check
from jaxviz.cluster.environment import IDS_VARIABLE
from jaxviz.cluster.launch import LaunchReport, check_launch
from jaxviz.cluster.shell import Budget, Shell
from jaxviz.figures.cards import SpecTable
from jaxviz.figures.layout import ArrayPanel
from jaxviz.placement import patterns
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning.plan import Plan
from jaxviz.text import count, size
from jaxviz.workshop.exercises import exercise
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require

_SIDE = 16
_ARRAY = jax.ShapeDtypeStruct((_SIDE, _SIDE), "float32")
BUDGET = 160 * 2**10
_FAULTY_SPECS = {
    "conv": {"kernel": P("data", None, None, "model"), "bias": P(None, "model")},
    "dense": {"weight": P("data", "model"), "bias": P()},
    "head": {"kernel": P("model", "data"), "bias": P()},
}
_GPUS_PER_NODE, _GPUS = 4, 16
_BINDING = r"--(gpus-per-task|ntasks-per-gpu|gpu-bind(?![= ]none))([= ][\w:,]+)?"
_FAULTY_SCRIPT = """#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
srun --gpus-per-task=1 python train.py
"""


def own_mesh() -> Exercise:
    target = _target({"a": 2, "b": 2, "c": 2}, P("c", "a"))
    return Exercise(partial(_judge_layout, target), picture=exercise.side_by_side(target))


def on_the_usual_mesh(wanted: P) -> Exercise:
    target = _target(exercise.MESH, wanted)
    return Exercise(
        partial(_judge_layout, target, exercise.MESH), picture=exercise.side_by_side(target)
    )


def _target(mesh: Mapping[str, int], spec: P) -> ArrayPanel:
    [leaf] = Plan(mesh, {"*": spec}).preview(_ARRAY)
    return ArrayPanel(leaf, "Target", leaf.info.type_text)


def _judge_layout(target: ArrayPanel, mesh: Any, spec: Any) -> Verdict:
    require(spec, P, "a PartitionSpec, such as P(None, 'model')")
    [leaf] = exercise.plan_on(exercise.DEVICES, mesh, {"*": spec}).preview(_ARRAY)
    mine = ArrayPanel(leaf, "Yours", f"{spec} on {dict(mesh)}")
    if leaf.status != "placed":
        return Verdict(False, leaf.note, exercise.side_by_side(target, mine))
    wanted, got = _shards(target.leaf), _shards(leaf)
    wrong = [device for device in range(exercise.DEVICES) if wanted[device] != got[device]]
    picture = exercise.side_by_side(target, mine._replace(marked=wrong))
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


def _elements(leaf: Leaf) -> int:
    return math.prod(leaf.info.shard_shape)


# What each slip counts for one leaf.
_SLIPS: dict[str, Callable[[Leaf], float]] = {
    "That is one whole copy. A device holds only its shard.": lambda leaf: leaf.nbytes,
    "That is an even share for every device. But devices along an axis that a spec does not "
    "name hold copies of one shard.": lambda leaf: leaf.nbytes / len(leaf.devices),
    "That is the total over all devices.": lambda leaf: leaf.shard_bytes * len(leaf.devices),
    "That counts elements. Multiply by the bytes of each.": _elements,
    "That takes 4 bytes for every element, but bfloat16 has 2.": lambda leaf: 4 * _elements(leaf),
    "That takes 2 bytes for every element, but float32 has 4.": lambda leaf: 2 * _elements(leaf),
    "That leaves out what is replicated, which every device holds whole.": lambda leaf: (
        0 if leaf.shard_shape == leaf.shape else leaf.shard_bytes
    ),
    "That leaves out Adam's moments.": lambda x: x.shard_bytes if "params/" in x.path else 0,
    "That counts one of Adam's two moments.": lambda x: 0 if "nu/" in x.path else x.shard_bytes,
}


def array_bytes() -> Exercise:
    tree = {"kernel": jax.ShapeDtypeStruct((4096, 1024), "float32")}
    return _predict(Plan(exercise.MESH, {"kernel": P(None, "data")}).preview(tree), "kernel")


def state_bytes() -> Exercise:
    shapes = {"embedding": (1000, 64), "kernel": (64, 256), "bias": (256,)}
    tree = {}
    for part, dtype in {"params": "bfloat16", "mu": "float32", "nu": "float32"}.items():
        tree[part] = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    plan = Plan(exercise.MESH, {"embedding": P("data", None), "kernel": P("data", "model")})
    return _predict(plan.preview(tree), *(f"params/{name}" for name in shapes))


def _predict(placement: Placement, *drawn: str) -> Exercise:
    right = exercise.fullest(placement)

    def judge(nbytes: Any) -> Verdict:
        nbytes = nbytes.item() if getattr(nbytes, "shape", None) == () else nbytes
        require(nbytes, Real, "a number of bytes, such as 512 * 128 * 4")
        if nbytes == right:
            hint = f"Each device holds {right:,} bytes, which is {size(right)}."
            return Verdict(True, hint, exercise.device_map(placement))
        slips = [hint for hint, slip in _SLIPS.items() if 0 < nbytes == sum(map(slip, placement))]
        otherwise = (
            f"That is too {'many' if nbytes > right else 'few'}. Read the shape of one shard off "
            "the picture, and multiply by the bytes of an element."
        )
        if len(placement) > 1:
            otherwise += " Add up every leaf."
        return Verdict(False, " Or: ".join(slips) or otherwise)  # Two slips can give one number.

    # The package's usual pictures would print the answer.
    picture = exercise.side_by_side(*(exercise.described(placement[path]) for path in drawn))
    return Exercise(judge, picture=picture)


def stray_leaf() -> Exercise:
    state = _state()
    placement = inspect(state)
    keys = [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(state)]
    from_keystr = dict(zip(keys, placement.paths, strict=True))  # As in "['layers'][0]['up']…".

    def judge(path: Any) -> Verdict:
        require(path, str, "a path as text, such as 'layers/0/up/kernel'")
        path = path.strip()
        path = from_keystr.get(path.removeprefix("state").replace('"', "'"), path)
        named = [placement.leaves[index] for index in patterns.matching(path, placement.paths)]
        if not named:
            hint = "No leaf has that path. The picture shows those of the first layer."
            return Verdict(False, hint, exercise.device_map(placement, only="layers/0"))
        picture = exercise.device_map(placement, only=path)
        if len(named) > 1:
            return Verdict(False, f"That names {count(len(named), 'leaf')}. Name one.", picture)
        [leaf] = named
        if check(Placement(tuple(other for other in placement if other is not leaf))).ok:
            return Verdict(
                True, check(placement).findings[0].message, exercise.device_map(placement)
            )
        where = f"{leaf.spec} on all {len(leaf.devices)} simulated devices, as meant"
        if not leaf.committed:
            where = "on one device, but uncommitted: JAX moves it where it is needed"
        hint = f"{leaf.path} is {where}. Look for a leaf that is placed unlike its twins."
        return Verdict(False, hint, picture)

    return Exercise(judge, given=state)


def _state() -> dict[str, Any]:
    def linear(*shape: int) -> dict[str, np.ndarray]:
        return {"kernel": np.ones(shape, "float32"), "bias": np.ones(shape[1], "float32")}

    devices = exercise.simulated()
    layers = [{"up": linear(32, 64), "down": linear(64, 32)} for _ in range(12)]
    plan = Plan(exercise.MESH, {"up/kernel": P("data", "model"), "down/kernel": P("model", "data")})
    state = plan.place({"layers": layers}, devices=devices)
    victim = state["layers"][7]["down"]
    victim["bias"] = jax.device_put(victim["bias"], devices[5])
    with jax.default_device(devices[0]):
        return state | {"step": jax.numpy.zeros((), "int32")}  # It looks astray, and is harmless.


def spec_tree() -> Exercise:
    picture = SpecTable(check_specs(_params(), _FAULTY_SPECS, exercise.MESH))
    return Exercise(_judge_specs, given=_params(), start=_FAULTY_SPECS, picture=picture)


def _params() -> dict[str, Any]:
    array = partial(jax.ShapeDtypeStruct, dtype="float32")
    kernels = {"conv": (3, 3, 64, 128), "dense": (512, 384), "head": (384, 10)}
    return {name: {"kernel": array(x), "bias": array(x[-1:])} for name, x in kernels.items()}


def _judge_specs(specs: Any) -> Verdict:
    require(specs, dict | P, "a dict of specs with the keys of the parameters")
    params = _params()
    report = check_specs(params, specs, exercise.MESH)
    if not report.ok:
        left, first = count(len(report.findings), "problem"), exercise.problem(report.findings[0])
        return Verdict(False, f"{left} left. {first}", SpecTable(report))

    def filled(spec: Any) -> Any:
        if spec is not None:
            require(spec, P, "bare specs, such as P('data', None)")
        return spec or P()  # None guarantees no split, so it counts as replicated.

    prefix = jax.tree.map(filled, specs, is_leaf=lambda spec: spec is None)
    each = jax.tree.leaves(jax.tree.broadcast(prefix, params))
    plan = Plan(exercise.MESH, zip(inspect(params).paths, each, strict=True))
    placement = exercise.preview_within(BUDGET, plan, params)
    held = exercise.fullest(placement)
    hint = f"JAX would accept these specs, and each device holds {size(held)} of {size(BUDGET)}."
    return Verdict(True, hint, exercise.device_map(placement))


def sbatch_script() -> Exercise:
    """An answer is right if the same program uses all of the same GPUs."""
    return Exercise(
        _judge_script,
        start=_FAULTY_SCRIPT,
        picture=check_launch(_FAULTY_SCRIPT, _GPUS_PER_NODE).figure(),
    )


def _judge_script(script: Any) -> Verdict:
    require(script, str, "the whole script as text")
    if not script.lstrip().startswith("#!"):
        return Verdict(False, "sbatch refuses a script whose first line is not like #!/bin/bash.")
    report = check_launch(script, _GPUS_PER_NODE)
    passed = False
    caveat = ""
    if report.allocated == _GPUS and report.findings:
        # The exercise's cluster deals tasks evenly, as Slurm does where a job has whole nodes.
        evenly = check_launch(f"#SBATCH --exclusive\n{textwrap.dedent(script)}", _GPUS_PER_NODE)
        if evenly.allocated == _GPUS and not evenly.findings:
            report = evenly
            caveat = (
                " Not every cluster deals tasks evenly or has CPUs to spare for them, so "
                f"#SBATCH --ntasks-per-node={_GPUS_PER_NODE} is safer."
            )
    if report.allocated not in (None, _GPUS):
        hint = f"The job must get {_GPUS} GPUs, and yours gets {report.allocated:,}."
    elif report.findings:  # Notes too: they mark what the check had to leave open or assume.
        hint = f"{report.summary}. {_option_to_blame(script, report) or report.findings[0].message}"
    elif not _starts_training(script):
        hint = "The script must still start train.py with srun."
    else:
        passed, hint = True, f"{report.summary}, as predicted from the script's text.{caveat}"
    return Verdict(passed, hint, report.figure())


def _option_to_blame(script: str, report: LaunchReport) -> str | None:
    """The option that is to blame for a fault, where one is."""
    code = report.findings[0].code
    without_comments = re.sub(r"#(?!SBATCH).*", "", script)
    counted = code in ("idle-gpus", "missing-gpu") and IDS_VARIABLE not in without_comments
    if counted and (tasks := report.nodes[0].tasks) != _GPUS_PER_NODE:
        amount = "too few" if tasks < _GPUS_PER_NODE else "too many"
        return (
            f"There are {amount} tasks: {tasks} on a node with {_GPUS_PER_NODE} GPUs, and JAX "
            "gives each task one GPU."
        )
    if not (flag := re.search(_BINDING, without_comments)):
        return None
    if counted:
        return (
            f"{flag[0]} is the mistake. Each task then sees only its own GPU, as GPU 0, but JAX "
            "asks for the GPU with the task's number. Remove it."
        )
    return f"{report.findings[0].message} Remove {flag[0]}, which binds GPUs to tasks."


def _starts_training(script: str) -> bool:
    for command in Shell({}, True, Budget()).commands(script):
        names = {word.rpartition("/")[2] for word in " ".join(command.words).split()}
        if "srun" in names and names & {"train.py", "train"}:
            return True
    return False
