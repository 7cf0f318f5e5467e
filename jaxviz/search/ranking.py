"""The order of candidates, and the reason for each one's place."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

from jaxviz.compiler.result import DryRun
from jaxviz.search.results import Candidate
from jaxviz.text import duration, size

_AS_FAST = 0.0005  # A share of the step that would be shown as 0.0%.
_MOSTLY_REPEATED = 1.1


def ranked(candidates: Collection[Candidate]) -> tuple[Candidate, ...]:
    """Compiled ones that fit, by time. Then those not compiled, and then those too large."""
    runs = [candidate.run for candidate in candidates if candidate.run]
    is_timed, has_links = all_timed(candidates), all(run.seconds is not None for run in runs)
    fewest_flops = min((run.flops for run in runs if run.flops is not None), default=0) or 1

    def rank(candidate: Candidate) -> tuple[float, ...]:
        run, is_over = candidate.run, candidate.fits is False
        cost: tuple[float, ...] = ()
        if run and not is_over and is_timed:
            cost = (run.step_seconds or 0,)
        elif run and not is_over:  # Within a tenth, arithmetic counts as equal.
            # What could not be read must not win as zero.
            arithmetic = math.inf if run.flops is None else round(run.flops / fewest_flops, 1)
            sent = sum(collective.total_bytes for collective in run.collectives)
            cost = (arithmetic, bool(run.unread), (run.seconds or 0) if has_links else sent)
        return is_over, run is None, candidate.fits is None, *cost, candidate.total_bytes

    order = sorted(candidates, key=rank)
    if not runs:
        return tuple(order)
    return tuple(replace(x, reason=_reason(x, order, is_timed)) for x in order)


def all_timed(candidates: Iterable[Candidate]) -> bool:
    return all(c.step_seconds is not None for c in candidates if c.run)


def failure(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0][:300]
    return f"The step fails. {type(error).__name__}: {reason}"


def _reason(candidate: Candidate, order: list[Candidate], is_timed: bool) -> str:
    run, first = candidate.run, order[0]
    if run is None:
        return "Its arrays alone are too large." if candidate.fits is False else "Not compiled."
    if candidate.fits is False or first.run is None:
        return _too_large(run, first, is_closest=candidate is first)
    if candidate is first:
        return _why_it_wins(run, order, is_timed)
    if candidate.fits is None and first.fits:
        return "The compiler cannot tell whether it fits."
    return _why_slower(candidate, first) if is_timed else _why_behind(run, first.run)


def _too_large(run: DryRun, first: Candidate, *, is_closest: bool) -> str:
    over = run.total_bytes - (run.hardware.memory_bytes if run.hardware else 0)
    text = f"{'The closest, but too' if is_closest else 'Too'} large by {size(over)}"
    if run.argument_bytes > run.total_bytes / 2:
        text += f": its arguments take {size(run.argument_bytes)}."
    else:
        text += f": its temporaries take {size(run.temp_bytes)}."
    own, best = run.step_seconds, first.step_seconds
    if first.fits and own and best and 1 - own / best > _AS_FAST:
        text += f" It would take {_percent(1 - own / best)} less time."
    return text


def _why_it_wins(run: DryRun, order: list[Candidate], is_timed: bool) -> str:
    rivals = sum(bool(x.run) and x.fits is not False for x in order)
    kind = "that fit" if order[0].fits else "compiled"
    if rivals == 1:
        text = f"The only one compiled{' that fits' if order[0].fits else ''}"
    elif is_timed:
        text = f"The fastest of {rivals} {kind}"
    else:
        traffic = "traffic that could be read" if run.unread else "traffic"
        text = f"The least arithmetic, and then the least {traffic}, of {rivals} {kind}"
    clauses = []
    if axes := _repeated_along(run):
        clauses.append(f"devices repeat work along {axes}")
    elif run.mesh.size > 1 and run.flops:
        clauses.append("no work is repeated")
    if (timing := run.timing) and run.mesh.size > 1:
        exposed = _percent(timing.exposed_seconds / timing.step_seconds)
        clauses.append(f"it waits on traffic for {exposed} of the step")
    return f"{text}: {', and '.join(clauses)}." if clauses else f"{text}."


def _why_slower(loser: Candidate, winner: Candidate) -> str:
    assert loser.run is not None
    assert winner.run is not None
    slow, fast = loser.run.timing, winner.run.timing
    assert slow is not None
    assert fast is not None
    ratio = slow.step_seconds / fast.step_seconds
    if ratio - 1 < _AS_FAST:
        more = loser.total_bytes - winner.total_bytes
        return f"About as fast, with {size(more)} more memory." if more > 0 else "About as fast."
    text = f"{ratio:,.1f} times as long" if ratio >= 2 else f"{_percent(ratio - 1)} slower"
    waits = slow.exposed_seconds - fast.exposed_seconds
    if waits >= slow.compute_seconds - fast.compute_seconds:
        cause = _most_grown(loser.run, winner.run)
        return f"{text}: it waits {duration(waits)} longer, mainly on {cause}."
    return f"{text}: {_why_more_compute(loser.run, winner.run)}."


def _why_behind(run: DryRun, winner: DryRun) -> str:
    if run.flops is None or winner.flops is None:
        return "The arithmetic could not be read."
    if run.flops > _MOSTLY_REPEATED * winner.flops > 0:
        return f"More arithmetic: {_why_more_compute(run, winner)}."
    if run.unread:
        return "Not all of its traffic could be read."
    if run.traffic_bytes == winner.traffic_bytes and run.seconds == winner.seconds:
        return "As much arithmetic and traffic."
    return f"More traffic: {_most_grown(run, winner)}."


def _why_more_compute(run: DryRun, winner: DryRun) -> str:
    extra = (run.flops or 0) / (winner.flops or 1)
    if extra > _MOSTLY_REPEATED and (axes := _repeated_along(run)):
        return f"devices repeat each other's work along {axes}"
    options, best = (x.training.options if x.training else {} for x in (run, winner))
    if extra > 1.005:
        cause = (
            "it recomputes more" if options.get("remat") != best.get("remat") else "it does more"
        )
        return f"{cause}, {_percent(extra - 1)} more FLOPs on each device"
    if options.get("accumulation", 1) > best.get("accumulation", 1):
        return "each microbatch reads the weights and adds to the gradients again"
    return "each device moves more through its own memory for the same FLOPs"


def _repeated_along(run: DryRun) -> str:
    """The axes along which a good part of the arithmetic is done more than once."""
    share = sum(work.flops / work.repeats for work in run.work)
    if run.flops is None or run.flops <= _MOSTLY_REPEATED * share:
        return ""
    most = max(run.work, key=lambda work: work.flops - work.flops / work.repeats)
    return " and ".join(most.axes) or "the mesh"


def _most_grown(run: DryRun, winner: DryRun) -> str:
    """The costliest kind of collective, over the axes that cost most beyond the winner's."""
    own, best = _waits(run), _waits(winner)
    axes = max(own, key=lambda axes: own[axes] - best.get(axes, 0), default=None)
    kinds = [kind for kind, over in run.grouped(lambda x: (x.kind, x.axes)) if over == axes]
    return f"{kinds[0]}s over {' and '.join(axes)}" if axes and kinds else "traffic"


def _waits(run: DryRun) -> dict[tuple[str, ...], float]:
    """By mesh axes, the seconds that compute does not hide. Without an estimate, the bytes."""
    if timing := run.timing:
        return timing.exposed_by_axes
    groups = run.grouped(lambda collective: collective.axes)
    return {axes: sum(x.total_bytes for x in group) for axes, group in groups.items()}


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.095 else f"{share:.0%}"
