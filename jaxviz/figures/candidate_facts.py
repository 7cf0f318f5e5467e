"""Sweeps and searches in words. Only a compiled step earns "best" or "fits"."""

from collections import defaultdict

from jaxviz.figures.facts import Facts, facts, facts_text, trust
from jaxviz.figures.hardware_text import utilisation_facts
from jaxviz.hardware.hosts import slices_text
from jaxviz.search.ranking import all_timed
from jaxviz.search.results import Candidate, Search, Sweep
from jaxviz.text import count, duration, shape_text, size

_MOST_LISTED = 12
_ROOMIER = 0.9  # Of the best's memory.
NO_STEP = (
    "By the memory of the arrays alone. That is no ranking: activations and time are unknown "
    "without a step. Pass a jv.Step to have each shape compiled."
)
_UNCONSTRAINED = (
    "XLA placed those that the step does not constrain. Holding them to the batch's spec with "
    "jax.lax.with_sharding_constraint can make another plan faster."
)
_UNTIMED = "By FLOPs on a device and then by traffic, since not every step's time is known."


@facts.register
def _sweep(sweep: Sweep) -> Facts:
    runs = [candidate.run for candidate in sweep.candidates if candidate.run]
    verdict = f"{len(sweep.candidates)} valid"
    if runs and sweep.hardware:
        verdict += f", {sum(bool(run.fits) for run in runs)} fitting"
    elif too_large := sum(candidate.fits is False for candidate in sweep.candidates):
        verdict += f", {too_large} too large"
    if runs and (waiting := sum(c.fits is not False and not c.run for c in sweep.candidates)):
        verdict += f", {waiting} not compiled"
    tried = count(len(sweep.candidates) + len(sweep.rejections), "shape")
    yield "Sweep", f"{tried} of {' × '.join(sweep.axes)} on {_devices(sweep)}: {verdict}."
    if runs:
        yield from _outcome(sweep)
    else:
        yield "Order", NO_STEP
    for warning in sweep.warnings[:_MOST_LISTED]:
        yield "Warning", f"{warning.message} Fix: {warning.fix}"
    shapes = defaultdict(list)
    for shape, reason in sweep.rejections:
        shapes[reason].append(shape)
    for reason, (first, *rest) in list(shapes.items())[:_MOST_LISTED]:
        more = f" or {len(rest)} more" if rest else ""
        yield f"Not {shape_text(first)}{more}", reason
    if len(shapes) > _MOST_LISTED:
        yield "…", "See .rejected for the other invalid shapes."


@facts.register
def _search(search: Search) -> Facts:
    compiled = len(search.candidates)
    text = f"{compiled} of {count(search.considered, 'plan')} compiled for {_devices(search)}."
    if not search.is_complete:
        text += " The search did not finish."
    elif search.rejections:
        text += " Arithmetic set the rest aside."
    yield "Search", text
    if compiled:
        yield from _outcome(search)
    if compiled and not search.candidates[0].options:
        yield "Activations", _UNCONSTRAINED


def _outcome(sweep: Sweep) -> Facts:
    first = sweep.candidates[0]
    run = first.run or next(candidate.run for candidate in sweep.candidates if candidate.run)
    if sweep.best:
        is_whole = all(c.run or c.fits is False for c in sweep.candidates)
        is_whole &= not isinstance(sweep, Search) or sweep.is_complete
        yield "Best" if is_whole else "Best so far", f"{first.label}: {figures_text(first)}."
        yield "Why", first.reason
        if run.hardware and (slices := slices_text(run.mesh, run.hardware)):
            yield "Slices", slices
        if run.timing:
            yield from utilisation_facts(run.timing)
        for finding in run.findings:
            if finding.severity != "note" and finding not in sweep.warnings:
                yield "Warning", f"{finding.message} Fix: {finding.fix}"
        if roomier := _roomier(sweep):
            yield "More room", f"{roomier.label}: {figures_text(roomier)}."
    elif first.run:
        yield "None fits", f"{first.label}. {first.reason}"
    if isinstance(sweep, Search) and sweep.shortfall:
        yield "Devices", sweep.shortfall
    is_timed = all_timed(sweep.candidates)
    yield "Order", "By estimated step time. Nothing was measured." if is_timed else _UNTIMED
    yield "Compiler", trust(run)


def _roomier(sweep: Sweep) -> Candidate | None:
    """If the best needs more than JAX's share of a device, the next that takes clearly less."""
    best, *others = sweep.candidates
    if sweep.hardware is None or best.total_bytes <= sweep.hardware.usable_bytes:
        return None
    most = _ROOMIER * best.total_bytes
    return next((x for x in others if x.run and x.fits and x.total_bytes <= most), None)


def _devices(sweep: Sweep) -> str:
    if sweep.hardware:
        return f"{sweep.devices:,} × {sweep.hardware.name}"
    return count(sweep.devices, "device")


def figures_text(candidate: Candidate) -> str:
    memory, run = size(candidate.total_bytes), candidate.run
    if run is None:
        return f"{memory} of arrays{', too large' if candidate.fits is False else ''}"
    if run.traffic_bytes is None:
        return f"unknown traffic, {memory} a device"
    if run.step_seconds is None:
        text = f"{size(run.traffic_bytes)} of traffic, {memory} a device"
    else:
        text = f"an estimated {duration(run.step_seconds)} a step, {memory} a device"
    return f"{text} (traffic partly counted)" if run.is_partial else text


def candidate_line(candidate: Candidate) -> str:
    return f"{candidate.label}: {figures_text(candidate)}. {candidate.reason}".rstrip()


def sweep_text(sweep: Sweep) -> str:
    lines = [facts_text(sweep)]
    lines += [f"  {candidate_line(candidate)}" for candidate in sweep.candidates[:_MOST_LISTED]]
    if len(sweep.candidates) > _MOST_LISTED:
        lines.append("  …")
    return "\n".join(lines)
