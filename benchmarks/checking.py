"""`check_function` on the whole table of train steps: its verdicts, and what it costs.

`python -m benchmarks.checking [PART]` prints a line for each step whose name contains PART.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

import jaxviz as jv
from tests.checks.function.steps import TABLE, Row

MOST_COST = 8


def _cpu_seconds(work: Callable[[], Any]) -> float:
    jax.clear_caches()
    start = time.process_time()
    work()
    return time.process_time() - start


def cost(row: Row) -> float:
    """The CPU time of checking a healthy step, over that of compiling and running it once."""
    args, make = row.build()
    ours = _cpu_seconds(lambda: row.check(args, make, "healthy"))
    # This comes last, since the step updates or donates its arguments.
    return ours / _cpu_seconds(lambda: jax.block_until_ready(make("healthy")(*args)))


def main(part: str = "") -> tuple[str, bool]:
    """The figures in words, and whether there was no false alarm, no miss and no cost over 8x.

    It needs eight CPU devices, so call it before anything else starts JAX, or in a new process.
    """
    jv.setup(cpu_devices=8)
    rows = [row for row in TABLE if part in str(row)]
    if not rows:
        raise SystemExit(f"No step has {part!r} in its name. One is {TABLE[0]}.")
    costs, alarms, misses = [], [], []
    for row in rows:
        costs.append(cost(row))
        wrong = row.wrong_verdicts(row.faults)
        alarms += [f"{row}: false alarm" for version in wrong if version == "healthy"]
        misses += [f"{row}: missed {version}" for version in wrong if version != "healthy"]
        print(f"{row}: cost {costs[-1]:.1f}x, wrong verdicts {wrong}", flush=True)
    figures = (
        f"{len(alarms)} false alarms in {len(rows)} steps, {len(misses)} misses in "
        f"{sum(len(row.faults) for row in rows)} faults; {statistics.median(costs):.1f}x the cost "
        f"of compiling and running once, {max(costs):.1f}x at most"
    )
    is_met = not alarms and not misses and max(costs) <= MOST_COST
    return "; ".join([figures, *alarms, *misses]), is_met


if __name__ == "__main__":
    words, met = main(*sys.argv[1:])
    print(words)
    sys.exit(not met)
