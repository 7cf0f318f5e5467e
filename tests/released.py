"""The interface that programs can rely on, described as plain data.

`python -m tests.released` prints it. A release adds that output to tests/fixtures/, less the
attributes that docs/api.md does not list.
"""

import argparse
import contextlib
import importlib
import inspect
import json
from unittest import mock

import numpy as np

import jaxviz as jv
from jaxviz import cli

# What the notebooks import from jaxviz.workshop.
WORKSHOP = {
    "cluster": ["run", "script"],
    "exercises": ["Exercise", "Verdict", "load"],
    "faulty_copies": ["FAULTS", "default_devices", "injected", "with_zeroed_replica"],
    "matmul": ["layouts"],
    "split_parameters": ["FIXES", "WAYS", "init_conv", "two_devices", "what_moves"],
    "training": ["abstract_state", "init", "make_step"],
    "unfit_specs": [
        *("IMAGE_SHAPE", "MISTAKES", "errors_one_by_one", "init_state", "jax_error"),
        *("state_and_specs", "train_step"),
    ],
    "wrong_results": ["run_faulty_release", "run_installed", "verdicts", "why_it_multiplies"],
}


def names():
    """Everything that can be imported, by its dotted name."""
    found = {f"jaxviz.{name}": getattr(jv, name) for name in jv.__all__}
    for module, members in WORKSHOP.items():
        imported = importlib.import_module(f"jaxviz.workshop.{module}")
        for name in members:
            found[f"{imported.__name__}.{name}"] = getattr(imported, name)
    return found


def results():
    """One of each kind of object that the library returns."""
    from jaxviz.workshop import cluster, exercises, wrong_results

    tree, plan = {"x": np.ones(8)}, jv.Plan("2", {"x": "data"})
    run = jv.dry_run(lambda x: x.sum(), tree["x"], plan=plan, hardware="v5e")
    sweep, placement = jv.sweep(tree, plan), plan.preview(tree)
    transfers = jv.check_transfers(jv.setup().devices(2), progress=False)
    launch = jv.check_launch("#!/bin/bash\n#SBATCH --gpus-per-node=1\nsrun python train.py")
    exercise = exercises.Exercise(exercises.Verdict)
    return {
        "Plan": plan,
        "Hardware": sweep.hardware,
        "Placement": placement,
        "Leaf": placement["x"],
        "Device": placement.devices[0],
        "Report": jv.check(tree),
        "Finding": jv.Finding("", "note", (), "", ""),
        "Collective": run.collectives[0],
        "A value": run.values[0],
        "A buffer": run.peak[0],
        "A timing": run.timing,
        "A training step": jv.training_step("transformer"),
        "The machine": jv.setup(),
        "An explorer": jv.explore(tree),
        "A transfer report": transfers,
        "A transfer": transfers.transfers[0],
        "A launch report": launch,
        "A node": launch.nodes[0],
        "A dry run": run,
        "A listing": run.listing(),
        "A line": run.listing()[0],
        "A comparison": run.compare(run),
        "A sweep": sweep,
        "A search": jv.search(jv.Step(lambda x: x.sum(), tree["x"]), devices=1, compiler="cpu"),
        "A candidate": sweep.candidates[0],
        "An exercise": exercise,
        "A verdict": exercise.check(True),
        "A job": cluster.Job((), 0, 0),
        "A run of notebook 02": wrong_results.Run("", (1, 1), "", np.ones(1), np.ones(1)),
    }


def parameters(value):
    """Name, kind and default of each parameter, or None for what cannot be called."""
    if not callable(value) or inspect.isbuiltin(value) or value is jv.Leaf:  # Only we make leaves.
        return None
    described = []
    for parameter in inspect.signature(value).parameters.values():
        if not parameter.name.startswith("_"):
            default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
            is_required = parameter.default is parameter.empty
            described.append(
                [parameter.name, parameter.kind.name, None if is_required else default]
            )
    return described


def attributes(result):
    public = [name for name in dir(result) if not name.startswith("_")]
    return {name: parameters(getattr(result, name)) for name in public}


def commands():
    """The options of each command, with their choices. argparse has no public way to list them."""
    caught = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with caught as parse, contextlib.suppress(SystemExit):
        cli.main([])
    [subcommands] = parse.call_args.args[0]._subparsers._group_actions
    found = {}
    for command, parser in subcommands.choices.items():
        found[command] = {}
        for action in parser._actions:
            for option in action.option_strings or [action.dest]:
                found[command][option] = list(action.choices or ())
    return found


def interface():
    described = {name: parameters(value) for name, value in names().items()}
    for kind, result in results().items():
        for name, value in attributes(result).items():
            described[f"{kind}.{name}"] = value
    return {"names": described, "commands": commands()}


if __name__ == "__main__":
    jv.setup()
    print(json.dumps(interface(), indent=1))
