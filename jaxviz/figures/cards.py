"""Results as named facts, which a card shows as escaped HTML and a terminal as lines."""

import html
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import singledispatch
from importlib.resources import files

from jaxviz.checks.report import Report
from jaxviz.checks.specs import SpecsReport
from jaxviz.checks.transfers import TransferReport
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.links import slices_text
from jaxviz.hardware.machine import Machine
from jaxviz.models.training_step import TrainingStep
from jaxviz.placement.devices import Roster
from jaxviz.placement.specs import format_spec
from jaxviz.planning.plan import Plan
from jaxviz.steps.comparison import MEASURES, Comparison
from jaxviz.steps.cost import Timing, constants_of
from jaxviz.steps.dump import CPU, CUDA
from jaxviz.steps.records import Collective
from jaxviz.steps.run import DryRun
from jaxviz.text import count, duration, listed, printable, shape_text, size

Facts = Iterator[tuple[str, str]]
_UNKNOWN = "not known"


def hardware_facts(hardware: Hardware) -> Facts:
    def speed(bandwidth: float | None) -> str:
        return f"{bandwidth / 1e9:g} GB/s a device, one way" if bandwidth else _UNKNOWN

    def sourced(value: str, key: str) -> str:
        return f"{value}. Source: {hardware.sources[key]}." if key in hardware.sources else value

    memory = hardware.capacity
    if hardware.usable_bytes < hardware.memory_bytes:
        memory += f", of which JAX takes {size(hardware.usable_bytes)}"
    rates = ", ".join(f"{rate / 1e12:,g} {dtype}" for dtype, rate in hardware.rates.items())
    bandwidth = hardware.memory_bandwidth
    link, network = "Inside a host", "Between hosts"
    if hardware.torus:
        link, network = f"Each link of a {hardware.torus.rank}-D torus", "Between slices"
    yield "Hardware", hardware.name
    yield "Memory", sourced(memory, "memory")
    streamed = f"{bandwidth / 1e9:,g} GB/s" if bandwidth else _UNKNOWN
    yield "Memory bandwidth", sourced(streamed, "memory_bandwidth")
    yield "Peak TFLOP/s", sourced(rates or _UNKNOWN, "flops")
    if rates:
        share = f"{constants_of(hardware).efficiency:.0%} of the peak, in estimates"
        yield "Sustained", sourced(share, "efficiency")
    yield "Devices a host", sourced(str(hardware.devices_per_host), "host")
    if hardware.slice_shape:
        yield "Slice", f"{shape_text(hardware.slice_shape)} chips. A larger mesh takes several."
    elif hardware.torus:
        yield "Slice", f"As large as the mesh, up to a pod of {hardware.torus.pod:,} chips."
    elif hardware.platform == "tpu":
        yield "Slice", "Not given, so each host is priced as a slice. Pass slice_shape."
    yield link, sourced(speed(hardware.link_bandwidth), "link")
    yield network, sourced(speed(hardware.network_bandwidth), "network")


def timing_line(timing: Timing) -> str:
    text = f"An estimated {duration(timing.step_seconds)} a step"
    if timing.tokens_per_second:
        text += f", or {_rounded(timing.tokens_per_second)} tokens a second"
    return f"{text}, limited by {timing.limit}."


def _rounded(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.0f}"


def timing_facts(timing: Timing) -> Facts:
    text = f"About {duration(timing.step_seconds)}, an estimate and not a measurement"
    if timing.traffic_seconds:
        compute, exposed = duration(timing.compute_seconds), duration(timing.exposed_seconds)
        text += f": {compute} of compute and {exposed} of exposed traffic"
    text += f". Limited by {timing.limit}."
    if timing.floor_seconds:
        text += f" No run can beat {duration(timing.floor_seconds)}."
    yield "Step time", text
    yield from utilisation_facts(timing)


def utilisation_facts(timing: Timing) -> Facts:
    if not timing.utilisation:
        return
    text = f"An estimated {timing.utilisation:.0%} of the peak FLOP/s"
    if timing.tokens_per_second:
        text += (
            f", or {timing.model_utilisation:.0%} by the model's own FLOPs (MFU). "
            f"About {_rounded(timing.tokens_per_second)} tokens a second"
        )
    yield "Utilisation", f"{text}."


@singledispatch
def facts(record: object) -> Facts:
    return iter(())


@facts.register
def _machine(machine: Machine) -> Facts:
    kinds = Counter(f"{d.device_kind} ({d.platform})" for d in machine.accelerators)
    real = ", ".join(f"{number} × {kind}" for kind, number in kinds.items())
    yield "Real", real or "no accelerator is attached"
    simulated = count(len(machine.simulated), "CPU device")
    yield "Simulated", f"{simulated}: placement is exact, speed and memory are the host's"
    yield "JAX", machine.jax_version
    for note in machine.notes:
        yield "Note", note


facts.register(Hardware, hardware_facts)
facts.register(Timing, timing_facts)


@facts.register
def _training_step(step: TrainingStep) -> Facts:
    yield from step.training.facts()


@facts.register
def _dry_run(run: DryRun) -> Facts:
    devices = f"{run.mesh.size:,} × {run.hardware.name}" if run.hardware else run.mesh.roster
    yield "Dry run", f"{run.mesh} on {devices}. Compiled only: nothing was executed."
    if run.hardware and (slices := slices_text(run.mesh, run.hardware)):
        yield "Slices", slices
    if run.training:
        yield from run.training.facts()
    memory = (
        f"{size(run.total_bytes)} a device: {size(run.argument_bytes)} of arguments, "
        f"{size(run.output_bytes)} of results, {size(run.temp_bytes)} of temporaries."
    )
    if "memory" in run.unknown:
        memory = f"At least {memory}"
    if run.hardware:
        verdict = {True: "Fits", False: "Does not fit", None: "It is not known whether it fits"}
        memory += f" {verdict[run.fits]} in {run.hardware.capacity}."
    yield "Memory", memory
    sent = "No collective that could be read." if run.unread else "No collective."
    if run.collectives:
        number = count(len(run.collectives), "collective")
        least = "at least " if run.unread else ""
        sent = f"{number}. In one call, each device moves {least}{traffic(run, run.collectives)}."
    if run.unread:
        sent += f" The total and the step's time are unknown: could not read {listed(run.unread)}."
    if run.seconds:
        sent += " Times are lower-bound estimates from link speeds, not measurements."
    yield "Traffic", sent
    for reason in dict.fromkeys(run.unknown.values()):
        yield "Unknown", f"{reason} So there is no estimate of the step's time."
    if timing := run.timing:
        yield from timing_facts(timing)
        if run.is_partial or not all(work.is_sure for work in run.work):
            yield "Caution", "The estimate leaves out, or takes once, what could not be counted."
    yield "Compiler", f"{trust(run)} {run.note}".rstrip()


@facts.register
def _comparison(comparison: Comparison) -> Facts:
    yield "Comparison", "One device's figures against the baseline's, both from the compiler."
    for name, change in comparison.changes.items():
        yield MEASURES[name].title, MEASURES[name].describe(change)


def trust(run: DryRun) -> str:
    if run.compiler == CUDA:
        return (
            f"XLA's CUDA compiler, for the {run.target}. Argument bytes are exact. "
            "Temporaries and collectives are read after optimisation. On hardware, "
            "autotuning and communication buffers can add memory."
        )
    if run.compiler != CPU:
        return "The job's own XLA compiler."
    text = (
        "XLA's CPU compiler. Argument bytes are exact. Temporaries are only a rough guide to "
        "an accelerator's. An accelerator's compiler may merge or move some collectives."
    )
    if run.hardware and run.hardware.platform == "gpu" and not run.note:
        text += " The cuda-compiler extra comes closer for GPUs."
    return text


def traffic(run: DryRun, collectives: Sequence[Collective]) -> str:
    text = size(sum(collective.total_bytes for collective in collectives))
    if run.seconds is not None:
        text += f", ≥ {duration(run.cost(collectives))}"
    if any(collective.count is None for collective in collectives):
        text += " (count unknown, taken as 1)"
    return text


def facts_text(record: object) -> str:
    return "\n".join(f"{name}: {fact}" for name, fact in facts(record))


def report_text(report: Report) -> str:
    passed = "ok: no other findings" if report.ignored else "ok: no findings"
    found = [str(finding) for finding in report.findings] or [passed]
    return "\n\n".join([*found, *ignored_text(report)])


def ignored_text(report: Report) -> list[str]:
    return [f"Ignored: {heading}" for heading in dict.fromkeys(f.heading for f in report.ignored)]


def transfers_text(report: TransferReport) -> str:
    intact = sum(transfer.fault is None for transfer in report.transfers)
    pairs = count(len(report.transfers), "ordered pair")
    return f"{intact} of {pairs} intact on {Roster.of(report.devices)}\n{report_text(report)}"


def dry_run_text(run: DryRun) -> str:
    text = facts_text(run)
    for (kind, axes), group in run.grouped(lambda c: (c.kind, c.axes)).items():
        text += f"\n  {kind} over {', '.join(axes)}: {traffic(run, group)}"
    return "\n\n".join([text, *map(str, run.findings), *ignored_text(run)])


STYLE = f"<style>{files(__package__).joinpath('style.css').read_text(encoding='utf-8')}</style>"
_MOST_FINDINGS, _MOST_ROWS = 30, 100


def html_text(content: str) -> str:
    """MathJax typesets what lies between delimiters, unless tags interrupt them."""
    escaped = html.escape(printable(content))
    return escaped.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def notice(content: str, tone: str = "note") -> str:
    """One message; `tone` is a severity or "ok"."""
    return f'<div class="jv-notice jv-{tone}" role="status">{html_text(content)}</div>'


def report_card(report: Report) -> str:
    cards = [
        f'<div class="jv-notice jv-{finding.severity}"><b>{finding.severity}</b> '
        f"<code>{html_text(finding.code)}</code> {html_text(finding.where)}\n"
        f"{html_text(finding.message)}\n<b>Fix:</b> {html_text(finding.fix)}</div>"
        for finding in report.findings[:_MOST_FINDINGS]
    ]
    if (rest := len(report.findings) - _MOST_FINDINGS) > 0:
        cards.append(notice(f"And {rest:,} more; print the report to see them all."))
    if not cards:
        cards.append(notice("No other findings." if report.ignored else "No findings.", "ok"))
    if report.ignored:
        cards.append(notice("\n".join(ignored_text(report))))
    return "".join(cards)


class SpecTable:
    """Shows a report's table with the faulty rows marked, but no word on how to mend them."""

    def __init__(self, report: SpecsReport) -> None:
        self._report = report

    def _repr_html_(self) -> str:
        return STYLE + specs_table(self._report)


def specs_card(report: SpecsReport) -> str:
    return report_card(report) + specs_table(report)


def specs_table(report: SpecsReport) -> str:
    """The tree and its specs side by side. Of a long tree, only the faults."""
    pairs = report.pairs
    shown = pairs if len(pairs) <= _MOST_ROWS else [p for p in pairs if p.faulty][:_MOST_ROWS]
    cells = ["<b>Path</b><b>In the tree</b><b>In the specs</b>"]
    for pair in shown:
        mark, style = ("▲ ", ' class="jv-faulty"') if pair.faulty else ("", "")
        columns = (mark + (pair.path or "(root)"), pair.in_tree, pair.in_specs)
        cells += (f"<span{style}>{html_text(column)}</span>" for column in columns)
    if len(shown) < len(pairs):
        cells.append(f"<i>{len(pairs) - len(shown):,} more rows</i>")
    return f'<div class="jv-facts jv-pairs">{"".join(cells)}</div>'


def plan_card(plan: Plan) -> str:
    rows = [("Mesh", str(plan.device_mesh))]
    rows += [(pattern, format_spec(spec)) for pattern, spec in plan.rule_list[:_MOST_ROWS]]
    if len(plan.rule_list) > _MOST_ROWS:
        rows.append(("…", f"{len(plan.rule_list) - _MOST_ROWS:,} more rules"))
    if plan.logical_axes:
        rows.append(("Logical axes", _logical_axes(plan)))
    rows.append(("Anything else", "its Flax annotation, or replicated"))
    return _table(rows) + (notice("\n".join(plan.changes)) if plan.changes else "")


def _logical_axes(plan: Plan) -> str:
    """Neighbours with the same mesh axes stand together. The order matters, so it stays."""
    groups = []
    for axes, pairs in itertools.groupby(plan.logical_axes, key=lambda pair: pair[1]):
        groups.append(f"{', '.join(name for name, _ in pairs)} → {axes!r}")
    return "; ".join(groups)


def facts_card(record: object) -> str:
    return _table(facts(record))


def dry_run_card(run: DryRun) -> str:
    return facts_card(run) + (report_card(run) if run.findings or run.ignored else "")


def _table(rows: Iterable[tuple[str, str]]) -> str:
    cells = "".join(
        f"<b>{html_text(name)}</b><span>{html_text(value)}</span>" for name, value in rows
    )
    return f'<div class="jv-facts">{cells}</div>'
