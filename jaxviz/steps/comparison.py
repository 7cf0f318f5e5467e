"""`run.compare`: whether a step costs more than it did, and which source lines account for it."""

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

_MOST_PAIRED = 200  # Finding the closest text takes quadratic time.


class Charge(NamedTuple):
    """Some bytes or FLOPs. `what` words them, and is all that identifies those without a line."""

    amount: int
    what: str
    stack: tuple[str, ...] = ()
    scope: str = ""


class Key(NamedTuple):
    """A line by its function and its text, which stay when it moves or its folder does."""

    function: str
    text: str


class Growth(NamedTuple):
    """What one line has gained.

    Attributes:
        item: The item whose like gained most.
        is_all: Whether those account for the whole gain.
        is_shared: Whether other callers or scopes than the item's reach the line.
    """

    before: int
    after: int
    item: Charge
    is_all: bool
    is_shared: bool

    @property
    def amount(self) -> int:
        return self.after - self.before


class _Pair(NamedTuple):
    """The items of one place, in the earlier run and in the later."""

    old: Sequence[Charge]
    new: Sequence[Charge]

    @property
    def gain(self) -> int:
        return _total(self.new) - _total(self.old)


_Groups = Mapping[Key, Sequence[Charge]]


def growth_by_line(
    old: Iterable[Charge], old_code: Code, new: Iterable[Charge], new_code: Code
) -> list[Growth]:
    """The lines that have more in `new`, with the greatest growth first."""
    # A dump that was read without its sources has no text. Then line numbers must do.
    if not (old_code.sources and new_code.sources):
        old_code = new_code = Code({})

    def split(pair: _Pair, key: Callable[[Code, Charge], Key]) -> list[_Pair]:
        before = _grouped(pair.old, partial(key, old_code))
        after = _grouped(pair.new, partial(key, new_code))
        earlier = dict(_edited(before, after))
        pairs = [_Pair(before.get(earlier.get(x, x), ()), items) for x, items in after.items()]
        return sorted(pairs, key=lambda pair: -pair.gain)

    found = []
    for line in split(_Pair(list(old), list(new)), _line):
        if line.gain > 0:
            routes = split(line, _route)
            item, gain = _most_gained(routes[0])
            totals = (_total(line.old), _total(line.new))
            found.append(Growth(*totals, item, gain >= line.gain, len(routes) > 1))
    return found


def _key(code: Code, source: str) -> Key:
    text = "".join(code.text(source).split())
    return Key(code.function_name(source), text or file_name(source))


def _line(code: Code, item: Charge) -> Key:
    return _key(code, item.stack[-1]) if item.stack else Key(patterns.template(item.what), "")


def _route(code: Code, item: Charge) -> Key:
    """The scope and the caller through which an item's line is reached."""
    caller = _key(code, item.stack[-2]) if len(item.stack) > 1 else Key("", "")
    return Key(f"{patterns.template(item.scope)} {caller.function}", caller.text)


def _grouped(items: Iterable[Charge], key: Callable[[Charge], Key]) -> _Groups:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _edited(before: _Groups, after: _Groups) -> Iterator[tuple[Key, Key]]:
    """Pairs of a line that is new and one that is gone, which are likely the same line."""
    gone, new = _unmatched(before, after), _unmatched(after, before)
    pairs = []
    for key, amount in new.items():
        matcher = difflib.SequenceMatcher(b=key.text, autojunk=False)
        for earlier, earlier_amount in gone.items():
            matcher.set_seq1(earlier.text)
            likeness, is_equal = matcher.quick_ratio(), amount == earlier_amount
            is_beside = key.function == earlier.function
            if likeness > 0.9 or (is_beside and (is_equal or likeness > 0.6)):
                pairs.append((is_equal, is_beside, likeness, key, earlier))
    for *_, key, earlier in sorted(pairs, reverse=True):
        if key in new and earlier in gone:
            del new[key], gone[earlier]
            yield key, earlier


def _unmatched(groups: _Groups, others: _Groups) -> dict[Key, int]:
    amounts = Counter(
        {key: _total(x) for key, x in groups.items() if key.text and key not in others}
    )
    return dict(amounts.most_common(_MOST_PAIRED))


def _most_gained(pair: _Pair) -> tuple[Charge, int]:
    gains: Counter[str] = Counter()
    for item in pair.new:
        gains[item.what] += item.amount
    for item in pair.old:
        gains[item.what] -= item.amount
    item = max(pair.new, key=lambda item: (gains[item.what], item.amount))
    scope = patterns.common_label(other.scope for other in pair.new)
    return item._replace(scope=scope), gains[item.what]


def _total(items: Iterable[Charge]) -> int:
    return sum(item.amount for item in items)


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


def _held(run: RunRecord) -> Iterator[Charge]:
    for buffer in run.peak:
        what = buffer.name
        if buffer.kind == "argument":
            what = f"the argument {buffer.name}"
        elif buffer.stack:
            what = f"{_KINDS.get(buffer.kind, buffer.kind)} {type_text(buffer.dtype, buffer.shape)}"
        yield Charge(buffer.bytes, what, buffer.stack, buffer.scope)


def _sent(run: RunRecord) -> Iterator[Charge]:
    for collective in run.collectives:
        what = f"{collective.kind} over {', '.join(collective.axes)}"
        yield Charge(collective.total_bytes, what, collective.stack, collective.scope)


def _computed(run: RunRecord) -> Iterator[Charge]:
    for work in run.work:
        what = f"{work.phase} matmuls".lstrip()
        if work.axes:
            what += f", repeated along {', '.join(work.axes)}"
        yield Charge(work.flops, what, work.stack, work.scope)


class Measure(NamedTuple):
    title: str
    total: Callable[[RunRecord], int | None]
    items: Callable[[RunRecord], Iterator[Charge]]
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


def _memory(run: RunRecord) -> int | None:
    return None if "memory" in run.unknown else run.total_bytes


_KINDS = {"saved": "saved activation"}
MEASURES = {
    "memory": Measure("Memory", _memory, _held, size),
    "traffic": Measure("Traffic", lambda run: run.traffic_bytes, _sent, size),
    "flops": Measure("FLOPs", lambda run: run.flops, _computed, _flops),
}


def compare(run: RunRecord, baseline: RunRecord, tolerance: float) -> Comparison:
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


def _not_compared(name: str, lacking: RunRecord, run: RunRecord) -> Finding:
    """A warning, since "ok" would say that the figure did not grow."""
    reason = lacking.unknown.get(name) or f"Could not read {listed(lacking.unread)}."
    where = "this run" if lacking is run else "the baseline"
    message = f"{MEASURES[name].title} cannot be compared: it is unknown in {where}. {reason}"
    fix = f"check it by hand, and accept the gap with .ignoring('partly-checked', {name!r})."
    return Finding("partly-checked", "warning", (name,), message, fix)


def _causes(measure: Measure, run: RunRecord, baseline: RunRecord, gain: int) -> Iterator[str]:
    code = run.code
    grown = growth_by_line(measure.items(baseline), baseline.code, measure.items(run), code)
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
