"""Fit the time model to the published runs, and print the tables of docs/hardware.md.

Exits 1 if a floor is above a measured time, or the estimate of a fitted run is more than 20% off.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import jaxviz as jv
from jaxviz.models import published
from jaxviz.steps import cost
from jaxviz.steps.cost import Constants
from jaxviz.steps.run import DryRun

TOLERANCE = 0.2
# Passes and overlap. A few runs cannot tell them from efficiency, so the fit leans to a guess.
GUESS, LOWEST, HIGHEST, LEANING = np.array([4.0, 0.7]), [0.0, 0.0], [12.0, 1.0], 0.5


@dataclass(frozen=True)
class Case:
    known: published.PublishedRun
    run: DryRun
    measured: float
    device: str
    platform: str

    def error(self, constants: Constants | None = None) -> float:
        timing = cost.time_of_run(self.run, constants)
        assert timing is not None
        return timing.step_seconds / self.measured - 1

    @property
    def fits(self) -> bool:
        """What a run kept in host memory is not held against its devices."""
        saved = sum(buffer.bytes for buffer in self.run.peak if buffer.kind == "saved")
        held = self.run.total_bytes - (saved if self.known.offloads else 0)
        return held <= jv.Hardware.preset(self.known.hardware).memory_bytes


def load(known: published.PublishedRun, compiler: str, saved: Path | None) -> Case:
    if saved and saved.exists():
        run = jv.load(saved)
    else:
        run = known.dry_run(compiler)
        if saved:
            run.save(saved)
    hardware = jv.Hardware.preset(known.hardware)
    return Case(known, run, known.measured_seconds, hardware.name, hardware.platform)


def fit(cases: Sequence[Case]) -> dict[str, Constants]:
    """The constants of each device of one platform. They minimise the errors' eighth powers."""
    devices = list(dict.fromkeys(case.device for case in cases))

    def constants(x: np.ndarray) -> dict[str, Constants]:
        return {device: Constants(x[2 + n], *x[:2]) for n, device in enumerate(devices)}

    def residuals(x: np.ndarray) -> list[float]:
        each = constants(x)
        errors = [case.error(each[case.device]) for case in cases]
        misses = [*errors, *(LEANING * (x[:2] / GUESS - 1))]
        return [miss * abs(miss) ** 3 / TOLERANCE**4 for miss in misses]

    bounds = (LOWEST + [0.3] * len(devices), HIGHEST + [1.0] * len(devices))
    start = [*GUESS, *[0.7] * len(devices)]
    return constants(least_squares(residuals, start, bounds=bounds, x_scale=start, ftol=1e-3).x)


def fitted_on(cases: Sequence[Case], platform: str) -> list[Case]:
    return [case for case in cases if case.platform == platform and not case.known.held_out]


def row(case: Case, cases: Sequence[Case]) -> str:
    known, run = case.known, case.run
    left_out = "held out"
    if not known.held_out:
        others = [other for other in fitted_on(cases, case.platform) if other is not case]
        left_out = f"{case.error(fit(others)[case.device]):+.0%}"
    memory = f"{run.total_bytes / 1e9:.1f} GB"
    if known.offloads:
        memory += ", offloaded"
    cells = [
        known.model,
        f"{run.mesh.size:,} {case.device.removeprefix('TPU ')}",
        known.mesh,
        "{batch:,} × {length:,}, {remat}".format_map(known.options),
        f"{case.measured:.3g}",
        f"{run.floor_seconds:.3g}",
        f"{run.step_seconds:.3g}",
        f"{case.error():+.0%}",
        left_out,
        memory if case.fits else f"**{memory}**",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the dry runs for next time")
    options = parser.parse_args()
    jv.setup()
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    cases = []
    for number, known in enumerate(published.runs()):
        if options.compiler == "cpu" or jv.Hardware.preset(known.hardware).platform == "gpu":
            saved = options.keep and options.keep / f"{options.compiler}-{number}.json"
            cases.append(load(known, options.compiler, saved))
    print("| Device | Efficiency | Passes | Overlap |\n|---|---|---|---|")
    for platform in dict.fromkeys(case.platform for case in cases):
        for device, (efficiency, passes, overlap) in fit(fitted_on(cases, platform)).items():
            print(f"| {device} | {efficiency:.2f} | {passes:.1f} | {overlap:.2f} |")
    print("\n| Model | Devices | Mesh | Batch, remat | Measured, s | Floor | Estimate ", end="")
    print("| Error | Left out | Memory |\n" + "|---" * 10 + "|")
    for case in cases:
        print(row(case, cases))
    is_below = all((case.run.floor_seconds or 0) <= case.measured for case in cases)
    is_near = all(case.known.held_out or abs(case.error()) <= TOLERANCE for case in cases)
    return int(not (is_below and is_near))


if __name__ == "__main__":
    sys.exit(main())
