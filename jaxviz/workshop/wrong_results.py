"""Notebook 02: running one script on two JAX releases, and drawing what they got wrong."""

import json
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from jaxviz.figures import charts, theme

FAULTY_RELEASE = "0.4.34"
# Its dependencies are pinned too, so that no later release of theirs can break it.
_PINS = f"jax=={FAULTY_RELEASE},ml-dtypes==0.5.0,numpy==2.1.2,opt-einsum==3.4.0,scipy==1.14.1"
_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Run:
    """One computation on one simulated mesh.

    Attributes:
        version: The release of JAX that ran it.
        mesh: The sizes of the axes (data, model).
        name: What was computed.
        sharded: The result on the mesh.
        expected: The result on one device.

    Example:
        >>> from jaxviz.workshop.wrong_results import Run
        >>> Run("0.4.34", (4, 2), "concatenate", np.full(4, 2.0), np.ones(4)).verdict
        '×2'
    """

    version: str
    mesh: tuple[int, int]
    name: str
    sharded: np.ndarray
    expected: np.ndarray

    @property
    def verdict(self) -> str:
        """Either "right", a constant factor such as "×2", or "wrong"."""
        factor = round(self.sharded[-1] / self.expected[-1])
        if factor < 1 or not np.allclose(self.sharded, factor * self.expected, atol=1e-6):
            return "wrong"
        return "right" if factor == 1 else f"×{factor}"


def run_installed(script: str) -> list[Run]:
    """Run notebook 02's script on the installed JAX, in a process of its own.

    Args:
        script: The path of `02_wrong_values.py`, or of a script that prints JSON like it.

    Returns:
        A `Run` for each computation and mesh.

    Example:
        >>> from jaxviz.workshop.wrong_results import run_installed
        >>> from pathlib import Path
        >>> _ = Path("nothing.py").write_text('''print('{"runs": []}')''')
        >>> run_installed("nothing.py")
        []
    """
    return _run([sys.executable, script])


def run_faulty_release(script: str) -> list[Run]:
    """Run notebook 02's script on JAX 0.4.34, in a throwaway uv environment.

    Args:
        script: As for `run_installed`.

    Returns:
        A `Run` for each computation and mesh. If that JAX cannot run, it prints why and returns [].

    Example:
        >>> from jaxviz.workshop.wrong_results import run_faulty_release
        >>> old = run_faulty_release("02_wrong_values.py")  # doctest: +SKIP
    """
    print(f"Running JAX {FAULTY_RELEASE} in isolation.")
    try:
        return run_isolated(script)
    except RuntimeError as error:
        print(f"JAX {FAULTY_RELEASE} could not be run; perhaps this machine is offline.")
        print("To use it offline, run `make prepare` or `jaxviz prepare` once with a network.")
        print(f"Carrying on with the installed JAX alone. The cause: {error}")
        return []


def run_isolated(script: str) -> list[Run]:
    """Run `script` on the faulty release, which is downloaded only if uv's cache lacks it."""
    # That release has no wheels past Python 3.13.
    python = sys.executable if sys.version_info < (3, 14) else "3.12"
    isolated = ["--quiet", "--no-project", "--isolated", "--python", python, "--with", _PINS]
    # The lab extra installs uv as a module, and conda installs it as a program.
    uv = [sys.executable, "-m", "uv"] if find_spec("uv") else ["uv"]
    try:
        # Unless told that it is offline, uv asks the index again even when it has every file.
        return _run([*uv, "run", "--offline", *isolated, script])
    except RuntimeError:
        print("Downloading it into uv's cache.", flush=True)
        return _run([*uv, "run", *isolated, script])


def _run(command: list[str]) -> list[Run]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(str(error)) from error
    if done.returncode:
        raise RuntimeError(" ".join(done.stderr.split())[-300:])
    output, runs = json.loads(done.stdout), []
    for on_mesh in output["runs"]:
        for name, result in on_mesh["results"].items():
            sharded, expected = np.array(result["sharded"]), np.array(result["expected"])
            runs.append(Run(output["version"], tuple(on_mesh["mesh"]), name, sharded, expected))
    return runs


def verdicts(runs: list[Run]) -> theme.Figure:
    """Draw which runs were right.

    Args:
        runs: What `run_faulty_release` and `run_installed` returned.

    Returns:
        A plotly figure, with a row for each release and computation, and a column for each mesh.

    Example:
        >>> from jaxviz.workshop.wrong_results import Run, verdicts
        >>> figure = verdicts([Run("0.4.34", (4, 2), "concatenate", np.full(4, 2.0), np.ones(4))])
    """
    table = {(run.version, run.name, run.mesh): run for run in runs}
    rows = list(dict.fromkeys((run.version, run.name) for run in runs))
    meshes = list(dict.fromkeys(run.mesh for run in runs))

    def cell(row: int, column: int) -> charts.Cell:
        run = table[(*rows[row], meshes[column])]
        hover = [f"ends in {run.sharded[-1]:.4g}; on one device, {run.expected[-1]:.4g}"]
        return charts.Cell(
            charts.GOOD if run.verdict == "right" else charts.BAD, run.verdict, hover
        )

    facts = ["Real runs on simulated CPU devices. Arrays are split over 'data'; 'model' is unused."]
    lines = theme.heading("Sharded results against one device's", facts, 120)
    down = charts.Side(len(rows), len(rows), lambda row: "JAX {}  {}".format(*rows[row]))
    across = charts.Side(len(meshes), len(meshes), lambda c: "data={}, model={}".format(*meshes[c]))
    return theme.Figure(charts.draw_grid(lines, down, across, cell, compact=False))


def why_it_multiplies(data: int, model: int) -> theme.Figure:
    """Draw what each device contributed to concatenate([ones(4), ones(12)]), and the sum.

    Args:
        data: The size of the axis that splits the arrays.
        model: The size of the unused axis.

    Returns:
        A plotly figure. It is an illustration, and runs no JAX.

    Example:
        >>> from jaxviz.workshop.wrong_results import why_it_multiplies
        >>> print(why_it_multiplies(4, 2).layout.title.text)
        <b>Summing over all 8 devices gives 2</b>...
    """
    owners = np.concatenate([np.arange(length) * data // length for length in (4, 12)])
    buffers = np.repeat(owners == np.arange(data)[:, None], model, axis=0).astype(int)
    values = np.vstack([buffers, buffers.sum(axis=0)])
    labels = [f"data={d}, model={m}" for d, m in np.ndindex(data, model)] + ["all-reduce"]

    def cell(row: int, column: int) -> charts.Cell:
        value = int(values[row, column])
        colour = {0: None, 1: charts.GOOD}.get(value, charts.BAD)
        return charts.Cell(colour, str(value), [f"{labels[row]}, element {column}"])

    facts = ["An illustration, not a run: a row for each device's buffer, then their sum."]
    lines = theme.heading(f"Summing over all {data * model} devices gives {model}", facts, 120)
    down, across = charts.Side(len(labels), 33, labels.__getitem__), charts.Side(16, 16, str)
    return theme.Figure(charts.draw_grid(lines, down, across, cell, compact=False))
