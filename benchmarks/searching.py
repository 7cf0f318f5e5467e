"""A search against compiling everything: `python -m benchmarks.searching [CASE ...]`.

The peers are every preset on every shape of the mesh, and notebook 07's rules on every shape of
theirs. Both get the remat and accumulation that the search chose. To be fair to them on time,
plans that shard alike are compiled once, and those whose arguments alone are too large not at all.
Times are CPU seconds, of this process and its worker together.
"""

import argparse
import math
import multiprocessing
import resource
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from jax.sharding import PartitionSpec as P

import jaxviz as jv
from benchmarks.compiling import cpu_seconds, peak_bytes
from jaxviz.placement.devices import factorings
from jaxviz.placement.specs import axes_of
from jaxviz.planning.presets import PRESETS
from jaxviz.steps import worker
from jaxviz.steps.search.results import Search
from jaxviz.steps.search.search import run_search

HARDWARE = jv.Hardware.preset("h100")
MOST_COMPILES, MOST_BEHIND, MOST_BYTES = 8, 1.02, 3e9
RULES = {
    "batch": P("data"),
    "embedding": P("model", "data"),
    "head/kernel": P("data", "model"),
    "o/kernel": P(None, "model", "data"),
    "down/kernel": P(None, "model", "data"),
    "kernel": P(None, "data", "model"),
}
# The notebook's model has no experts. These split each expert as it splits an MLP.
EXPERT_RULES = {
    "router/kernel": P(None, "data"),
    "mlp/down": P(None, None, "model", "data"),
    "mlp/gate": P(None, None, "data", "model"),
    "mlp/up": P(None, None, "data", "model"),
}


class Case(NamedTuple):
    """A device has two sequences of 4,096 tokens. `most_time` is a share of the exhaustive time."""

    model: str
    devices: int
    most_time: float = math.inf


CASES = {
    "8b-8": Case("llama-3-8b", 8),
    "8b-64": Case("llama-3-8b", 64),
    "70b-256": Case("llama-3-70b", 256, most_time=0.2),
    "mixtral-64": Case("mixtral-8x7b", 64),
}


def every_preset(step: jv.Step, axes: Sequence[str], devices: int) -> Iterator[jv.Plan]:
    seen = set()
    for shape in factorings(devices, len(axes)):
        for name in PRESETS:
            plan = jv.Plan.preset(name, step, dict(zip(axes, shape, strict=True)))
            preview = plan.preview(step)
            key = (effect(plan), *((x.shard_shape, x.info.replica_axes) for x in preview))
            if key not in seen and sum(x.shard_bytes for x in preview) <= HARDWARE.memory_bytes:
                seen.add(key)
                yield plan


def effect(plan: jv.Plan) -> tuple[object, ...]:
    """The shape and the logical axes, without the axes of size 1, which split nothing."""
    pairs = [(name, a) for name, to in plan.logical_axes for a in axes_of(to) if plan.mesh[a] > 1]
    return plan.device_mesh.axis_sizes, frozenset(pairs)


def measure(case: Case, compiler: str | None) -> tuple[str, bool]:
    jv.setup()
    given = jv.training_step(case.model, batch=2 * case.devices, length=4096)
    results: list[Search] = []
    searching = cpu_seconds(
        lambda: run_search(given, case.devices, HARDWARE, compiler, lambda s, _: results.append(s))
    )
    worker.end_all()  # A child's peak is known once it has ended.
    peak = peak_bytes(resource.RUSAGE_SELF) + peak_bytes(resource.RUSAGE_CHILDREN)
    found = results[-1]
    if found.best is None:
        return f"{case.model} on {case.devices}: nothing fits. {found.shortfall}", False
    step, run = found.best.step, found.best.run

    times = []

    def exhaust() -> None:
        for plan in every_preset(step, found.axes, case.devices):
            peer = jv.dry_run(step, plan=plan, hardware=HARDWARE, compiler=compiler)
            times.append(peer.step_seconds if peer.fits else math.inf)

    exhaustive = cpu_seconds(exhaust)
    rules = (EXPERT_RULES if step.config.experts else {}) | RULES
    by_hand = jv.Plan({"data": case.devices, "model": 1}, rules)
    written = jv.sweep(step, by_hand, hardware=HARDWARE, compiler=compiler).best
    behind_presets = run.step_seconds / min(times)
    behind_rules = run.step_seconds / (written.step_seconds if written else math.inf)
    share, compiles = searching / exhaustive, len(found.candidates)
    line = (
        f"{case.model} on {case.devices} H100s, {run.compiler} compiler: {found.best.label}, "
        f"{run.step_seconds:.3f} s. {behind_presets:.3f}x the best of {len(times)} presets "
        f"(at most {MOST_BEHIND:g}x), {behind_rules:.3f}x the written rules (at most 1x). "
        f"{compiles} compiles in {searching:.0f} s, {share:.2f}x the exhaustive "
        f"{exhaustive:.0f} s, {peak / 1e9:.2f} GB in all"
    )
    is_fast = behind_presets <= MOST_BEHIND and round(behind_rules, 3) <= 1
    is_cheap = compiles <= MOST_COMPILES and share <= case.most_time and peak <= MOST_BYTES
    return line, is_fast and is_cheap


def main(cases: Sequence[str] = (), compiler: str | None = None) -> tuple[str, bool]:
    """A line of figures for each case, and whether all of them met their targets."""
    results = []
    for name in cases or CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(measure, CASES[name], compiler).result())
    return "\n".join(line for line, _ in results), all(is_met for _, is_met in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--compiler", choices=["cpu", "cuda"])
    options = parser.parse_args()
    if strays := [name for name in options.cases if name not in CASES]:
        parser.error(f"There is no case {strays[0]!r}. Choose from {', '.join(CASES)}.")
    words, met = main(options.cases, options.compiler)
    print(words)
    sys.exit(not met)
