"""`run.compare`: whether a step costs more than it did, and which source lines account for it.

Lines move between two versions of a program. So they are matched by their function and their text,
and an edited line by how similar its text is.
"""

import difflib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import NamedTuple

import humanize

from jaxviz.checks.report import Finding, Report
from jaxviz.placement import patterns
from jaxviz.placement.specs import type_text
from jaxviz.steps.records import RunRecord
from jaxviz.steps.source_text import Code, file_name
from jaxviz.text import count, listed, size

_MOST_NAMED = 3  # The lines that a finding names.
_LEAST_NAMED = 0.1  # Each has at least this share of the greatest growth.
_MOST_PAIRED = 200  # Finding the closest text takes quadratic time.
# Chosen: the difflib ratios above which a new line is taken for an edit of one that is gone.
_SIMILAR_IN_FUNCTION, _SIMILAR_ANYWHERE = 0.6, 0.9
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


class Charge(NamedTuple):
    """Bytes or FLOPs at one place. `what` describes them, and identifies those with no line."""

    amount: int
    what: str
    stack: tuple[str, ...] = ()
    scope: str = ""


class _LineKey(NamedTuple):
    """A line by its function and its text, which stay when it moves or its folder does."""

    function: str
    text: str


class LineGrowth(NamedTuple):
    """How much one source line's bytes or FLOPs grew since the baseline.

    Attributes:
        charge: The kind of buffer, collective or matmul on that line that grew most.
        is_all: Whether that kind accounts for all of the line's growth.
        is_shared: Whether the line is also reached through other callers or scopes.
    """

    before: int
    after: int
    charge: Charge
    is_all: bool
    is_shared: bool

    @property
    def amount(self) -> int:
        return self.after - self.before


class _BeforeAfter(NamedTuple):
    """The charges of one place, in the baseline and in the run."""

    old: Sequence[Charge]
    new: Sequence[Charge]

    @property
    def gain(self) -> int:
        return _total(self.new) - _total(self.old)


_Groups = Mapping[_LineKey, Sequence[Charge]]


class _Metric(NamedTuple):
    """One figure that is compared: its total in a run, and the charges that make it up."""

    title: str
    total: Callable[[RunRecord], int | None]
    charges: Callable[[RunRecord], Iterator[Charge]]
    format: Callable[[float], str]

    def describe(self, change: Change) -> str:
        before, after = change
        if before is None or after is None:
            old, new = ("unknown" if x is None else self.format(x) for x in change)
            return f"not compared: {old} before, and {new} now"
        if before == after:
            return f"{self.format(after)}, as before"
        share = ""
        if before:
            ratio = after / before
            share = f", {ratio - 1:+.1%}" if ratio < 2 else f", {ratio:,.1f}×"
        difference = f"{'+' if after > before else '-'}{self.format(abs(after - before))}"
        return f"from {self.format(before)} to {self.format(after)} ({difference}{share})"


def compare(run: RunRecord, baseline: RunRecord, tolerance: float) -> Comparison:
    if not isinstance(tolerance, Real) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance is {tolerance!r}. Give a share from 0, such as 0.05 for 5%.")
    changes, findings = {}, list(_caveats(run, baseline))
    for name, metric in METRICS.items():
        change = changes[name] = Change(metric.total(baseline), metric.total(run))
        if change.before is None or change.after is None:
            findings.append(_not_compared(name, run if change.after is None else baseline, run))
        elif (gain := change.after - change.before) > change.before * tolerance:
            lines = [f"{metric.title} of a device grew {metric.describe(change)}."]
            if name == "memory" and not (run.timeline and baseline.timeline):
                lines.append("One of the runs lacks XLA's buffers, so no line can be named.")
            else:
                lines += _causes(metric, run, baseline, gain)
            fix = f"{_ACCEPT} If not, undo the change at the first place named, or what feeds it."
            findings.append(Finding("grew", "warning", (name,), "\n".join(lines), fix))
    return Comparison(findings, changes=changes)


def _not_compared(name: str, lacking: RunRecord, run: RunRecord) -> Finding:
    """A warning, since "ok" would say that the figure did not grow."""
    reason = lacking.unknown.get(name) or f"Could not read {listed(lacking.unread)}."
    where = "this run" if lacking is run else "the baseline"
    message = f"{METRICS[name].title} cannot be compared: it is unknown in {where}. {reason}"
    fix = f"check it by hand, and accept the gap with .ignoring('partly-checked', {name!r})."
    return Finding("partly-checked", "warning", (name,), message, fix)


def _causes(metric: _Metric, run: RunRecord, baseline: RunRecord, gain: int) -> Iterator[str]:
    code = run.code
    grown = growth_by_line(metric.charges(baseline), baseline.code, metric.charges(run), code)
    named = [x for x in grown[:_MOST_NAMED] if x.amount >= _LEAST_NAMED * grown[0].amount]
    for cause in named:
        earlier = f"was {metric.format(cause.before)}" if cause.before else "new"
        what = _describe_growth(cause, None if run.workload else code)
        yield f"  +{metric.format(cause.amount)} ({earlier}): {what}"
    if rest := grown[len(named) :]:
        amount = metric.format(sum(cause.amount for cause in rest))
        yield f"  +{amount} in {count(len(rest), 'other place')}"
    if (fallen := sum(x.amount for x in grown) - gain) > 0:
        yield f"  -{metric.format(fallen)} elsewhere"


def _describe_growth(cause: LineGrowth, code: Code | None) -> str:
    """`code` is None for a built-in model, whose scopes name its parts in place of its lines."""
    text = cause.charge.what
    *callers, source = cause.charge.stack or ("",)
    if not cause.is_all:
        text = f"led by {text}"
    if cause.charge.scope:
        text += f" in {cause.charge.scope}"
    if code is None:
        return text
    if source:
        text += f" at {source}"
    if callers and cause.is_shared:
        text += f", called from {callers[-1]}"
    if line := code.text(source).strip():
        text += f"\n      {line}"
    return text


def _caveats(run: RunRecord, baseline: RunRecord) -> Iterator[Finding]:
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


def growth_by_line(
    old: Iterable[Charge], old_code: Code, new: Iterable[Charge], new_code: Code
) -> list[LineGrowth]:
    """The lines that have more in `new`, with the greatest growth first."""
    # A dump that was read without its sources has no text. Then line numbers must do.
    if not (old_code.sources and new_code.sources):
        old_code = new_code = Code({})

    def split(pair: _BeforeAfter, key: Callable[[Code, Charge], _LineKey]) -> list[_BeforeAfter]:
        before = _grouped(pair.old, partial(key, old_code))
        after = _grouped(pair.new, partial(key, new_code))
        earlier = dict(_edited_lines(before, after))
        pairs = [
            _BeforeAfter(before.get(earlier.get(x, x), ()), charges) for x, charges in after.items()
        ]
        return sorted(pairs, key=lambda pair: -pair.gain)

    found = []
    for line in split(_BeforeAfter(list(old), list(new)), _line_key):
        if line.gain > 0:
            routes = split(line, _caller_key)
            charge, gain = _leading_charge(routes[0])
            found.append(
                LineGrowth(
                    before=_total(line.old),
                    after=_total(line.new),
                    charge=charge,
                    is_all=gain >= line.gain,
                    is_shared=len(routes) > 1,
                )
            )
    return found


def _source_key(code: Code, source: str) -> _LineKey:
    text = "".join(code.text(source).split())
    return _LineKey(code.function_name(source), text or file_name(source))


def _line_key(code: Code, charge: Charge) -> _LineKey:
    return (
        _source_key(code, charge.stack[-1])
        if charge.stack
        else _LineKey(patterns.template(charge.what), "")
    )


def _caller_key(code: Code, charge: Charge) -> _LineKey:
    """The scope and the caller through which a charge's line is reached."""
    caller = _source_key(code, charge.stack[-2]) if len(charge.stack) > 1 else _LineKey("", "")
    return _LineKey(f"{patterns.template(charge.scope)} {caller.function}", caller.text)


def _grouped(charges: Iterable[Charge], key: Callable[[Charge], _LineKey]) -> _Groups:
    groups = defaultdict(list)
    for charge in charges:
        groups[key(charge)].append(charge)
    return dict(groups)


def _edited_lines(before: _Groups, after: _Groups) -> Iterator[tuple[_LineKey, _LineKey]]:
    """Pairs of a line that is new and one that is gone, which are likely the same line."""
    gone, new = _unmatched(before, after), _unmatched(after, before)
    pairs = []
    for key, amount in new.items():
        matcher = difflib.SequenceMatcher(b=key.text, autojunk=False)
        for earlier, earlier_amount in gone.items():
            matcher.set_seq1(earlier.text)
            similarity, same_amount = matcher.quick_ratio(), amount == earlier_amount
            same_function = key.function == earlier.function
            is_edit = same_function and (same_amount or similarity > _SIMILAR_IN_FUNCTION)
            if is_edit or similarity > _SIMILAR_ANYWHERE:
                pairs.append((same_amount, same_function, similarity, key, earlier))
    for *_, key, earlier in sorted(pairs, reverse=True):
        if key in new and earlier in gone:
            del new[key], gone[earlier]
            yield key, earlier


def _unmatched(groups: _Groups, others: _Groups) -> dict[_LineKey, int]:
    amounts = Counter(
        {key: _total(x) for key, x in groups.items() if key.text and key not in others}
    )
    return dict(amounts.most_common(_MOST_PAIRED))


def _leading_charge(pair: _BeforeAfter) -> tuple[Charge, int]:
    """The largest charge of the kind that grew most, and by how much that kind grew."""
    gains: Counter[str] = Counter()
    for charge in pair.new:
        gains[charge.what] += charge.amount
    for charge in pair.old:
        gains[charge.what] -= charge.amount
    charge = max(pair.new, key=lambda charge: (gains[charge.what], charge.amount))
    scope = patterns.common_label(other.scope for other in pair.new)
    return charge._replace(scope=scope), gains[charge.what]


def _total(charges: Iterable[Charge]) -> int:
    return sum(charge.amount for charge in charges)


def _memory_charges(run: RunRecord) -> Iterator[Charge]:
    for buffer in run.peak:
        what = buffer.name
        if buffer.kind == "argument":
            what = f"the argument {buffer.name}"
        elif buffer.stack:
            kind = "saved activation" if buffer.kind == "saved" else buffer.kind
            what = f"{kind} {type_text(buffer.dtype, buffer.shape)}"
        yield Charge(buffer.bytes, what, buffer.stack, buffer.scope)


def _traffic_charges(run: RunRecord) -> Iterator[Charge]:
    for collective in run.collectives:
        what = f"{collective.kind} over {', '.join(collective.axes)}"
        yield Charge(collective.total_bytes, what, collective.stack, collective.scope)


def _flop_charges(run: RunRecord) -> Iterator[Charge]:
    for work in run.work:
        what = f"{work.phase} matmuls".lstrip()
        if work.axes:
            what += f", repeated along {', '.join(work.axes)}"
        yield Charge(work.flops, what, work.stack, work.scope)


def _format_flops(number: float) -> str:
    return humanize.metric(number, "FLOP") if number else "0 FLOP"


def _memory_bytes(run: RunRecord) -> int | None:
    return None if "memory" in run.unknown else run.total_bytes


METRICS = {
    "memory": _Metric("Memory", _memory_bytes, _memory_charges, size),
    "traffic": _Metric("Traffic", lambda run: run.traffic_bytes, _traffic_charges, size),
    "flops": _Metric("FLOPs", lambda run: run.flops, _flop_charges, _format_flops),
}
