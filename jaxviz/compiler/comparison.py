"""`run.compare`: whether a step costs more than it did."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import humanize

from jaxviz.checks.report import Finding, Report
from jaxviz.compiler import growth
from jaxviz.compiler.code import Code
from jaxviz.compiler.growth import Growth, Item
from jaxviz.placement.info import type_text
from jaxviz.text import count, listed, size

if TYPE_CHECKING:
    from jaxviz.compiler.result import DryRun

_MOST_NAMED = 3
_LEAST_NAMED = 0.1  # Of the greatest growth.
_ACCEPT = "if that is meant, save this run as the new baseline."


class Change(NamedTuple):
    """One figure of a device, in the baseline and in the run. None where it could not be read."""

    before: int | None
    after: int | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Comparison(Report):
    """A `Report` on what a step costs against a baseline, from `run.compare`.

    Attributes:
        changes: For "memory", "traffic" and "flops", a device's figure `before` and `after`.

    Example:
        >>> run = jv.dry_run(lambda x: x @ x, np.ones((8, 8), "float32"), plan=jv.Plan("1"))
        >>> run.compare(run).changes["flops"]
        Change(before=1024, after=1024)
    """

    changes: dict[str, Change] = field(hash=False)


def _held(run: "DryRun") -> Iterator[Item]:
    for buffer in run.peak:
        what = buffer.name
        if buffer.kind == "argument":
            what = f"the argument {buffer.name}"
        elif buffer.stack:
            what = f"{_KINDS.get(buffer.kind, buffer.kind)} {type_text(buffer.dtype, buffer.shape)}"
        yield Item(buffer.bytes, what, buffer.stack, buffer.scope)


def _sent(run: "DryRun") -> Iterator[Item]:
    for collective in run.collectives:
        what = f"{collective.kind} over {', '.join(collective.axes)}"
        yield Item(collective.total_bytes, what, collective.stack, collective.scope)


def _computed(run: "DryRun") -> Iterator[Item]:
    for work in run.work:
        what = f"{work.phase} matmuls".lstrip()
        if work.axes:
            what += f", repeated along {', '.join(work.axes)}"
        yield Item(work.flops, what, work.stack, work.scope)


class Measure(NamedTuple):
    title: str
    total: Callable[["DryRun"], int | None]
    items: Callable[["DryRun"], Iterator[Item]]
    worded: Callable[[float], str]

    def describe(self, change: Change) -> str:
        before, after = change
        if before is None or after is None:
            old, new = ("unknown" if x is None else self.worded(x) for x in change)
            return f"not compared: {old} before, and {new} now"
        if before == after:
            return f"{self.worded(after)}, as before"
        share = ""
        if before:
            ratio = after / before
            share = f", {ratio - 1:+.1%}" if ratio < 2 else f", {ratio:,.1f}×"
        difference = f"{'+' if after > before else '-'}{self.worded(abs(after - before))}"
        return f"from {self.worded(before)} to {self.worded(after)} ({difference}{share})"


def _flops(number: float) -> str:
    return humanize.metric(number, "FLOP") if number else "0 FLOP"


def _memory(run: "DryRun") -> int | None:
    return None if "memory" in run.unknown else run.total_bytes


_KINDS = {"saved": "saved activation"}
MEASURES = {
    "memory": Measure("Memory", _memory, _held, size),
    "traffic": Measure("Traffic", lambda run: run.traffic_bytes, _sent, size),
    "flops": Measure("FLOPs", lambda run: run.flops, _computed, _flops),
}


def compare(run: "DryRun", baseline: "DryRun", tolerance: float) -> Comparison:
    if not isinstance(tolerance, Real) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance is {tolerance!r}. Give a share from 0, such as 0.05 for 5%.")
    changes, findings = {}, list(_caveats(run, baseline))
    for name, measure in MEASURES.items():
        change = changes[name] = Change(measure.total(baseline), measure.total(run))
        if change.before is None or change.after is None:
            findings.append(_not_compared(name, run if change.after is None else baseline, run))
        elif (gain := change.after - change.before) > change.before * tolerance:
            lines = [f"{measure.title} of a device grew {measure.describe(change)}."]
            if name == "memory" and not (run.timeline and baseline.timeline):
                lines.append("One of the runs lacks XLA's buffers, so no line can be named.")
            else:
                lines += _causes(measure, run, baseline, gain)
            fix = f"{_ACCEPT} If not, undo the change at the first place named, or what feeds it."
            findings.append(Finding("grew", "warning", (name,), "\n".join(lines), fix))
    return Comparison(findings, changes=changes)


def _not_compared(name: str, lacking: "DryRun", run: "DryRun") -> Finding:
    """A warning, since "ok" would say that the figure did not grow."""
    reason = lacking.unknown.get(name) or f"Could not read {listed(lacking.unread)}."
    where = "this run" if lacking is run else "the baseline"
    message = f"{MEASURES[name].title} cannot be compared: it is unknown in {where}. {reason}"
    fix = f"check it by hand, and accept the gap with .ignoring('partly-checked', {name!r})."
    return Finding("partly-checked", "warning", (name,), message, fix)


def _causes(measure: Measure, run: "DryRun", baseline: "DryRun", gain: int) -> Iterator[str]:
    code = run.code
    grown = growth.by_line(measure.items(baseline), baseline.code, measure.items(run), code)
    named = [x for x in grown[:_MOST_NAMED] if x.amount >= _LEAST_NAMED * grown[0].amount]
    for cause in named:
        earlier = f"was {measure.worded(cause.before)}" if cause.before else "new"
        yield f"  +{measure.worded(cause.amount)} ({earlier}): {_place(cause, code)}"
    if rest := grown[len(named) :]:
        amount = measure.worded(sum(cause.amount for cause in rest))
        yield f"  +{amount} in {count(len(rest), 'other place')}"
    if (fallen := sum(x.amount for x in grown) - gain) > 0:
        yield f"  -{measure.worded(fallen)} elsewhere"


def _place(cause: Growth, code: Code) -> str:
    text, (*callers, source) = cause.item.what, cause.item.stack or ("",)
    if not cause.is_all:
        text = f"led by {text}"
    if cause.item.scope:
        text += f" in {cause.item.scope}"
    if source:
        text += f" at {source}"
    if callers and cause.is_shared:
        text += f", called from {callers[-1]}"
    if line := code.text(source).strip():
        text += f"\n      {line}"
    return text


def _caveats(run: "DryRun", baseline: "DryRun") -> Iterator[Finding]:
    """What keeps a verdict of "ok" from meaning that nothing grew."""
    if run.compiler != baseline.compiler:
        message = (
            f"The baseline is from XLA's {baseline.compiler.upper()} compiler and this run from "
            f"its {run.compiler.upper()} compiler. Their figures differ for the same step, "
            "which can hide growth or feign it."
        )
        fix = f"pass compiler={baseline.compiler!r} to jv.dry_run, or save the baseline again."
        yield Finding("unlike-baseline", "warning", (), message, fix)
    if run.mesh.sizes != baseline.mesh.sizes:
        message = (
            f"The baseline's mesh is {baseline.mesh}, and this run's is {run.mesh}. "
            "The figures that are compared are those of one device."
        )
        yield Finding("unlike-baseline", "note", (), message, _ACCEPT)
    for name, one in (("the baseline", baseline), ("this run", run)):
        gaps = [x.message for x in one.findings if x.code == "partly-checked"]
        if gaps:
            message = f"Growth can go unseen in what {name} leaves out. {' '.join(gaps)}"
            yield Finding("partly-checked", "note", (), message, f"see the findings of {name}.")
