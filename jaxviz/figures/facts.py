"""Results in words: named facts, which a card shows as a table and a terminal as lines."""

from collections import Counter
from collections.abc import Sequence
from functools import singledispatch

from jaxviz.checks.report import Report
from jaxviz.checks.transfers import TransferReport
from jaxviz.compiler.backends import CPU, CUDA
from jaxviz.compiler.comparison import MEASURES, Comparison
from jaxviz.compiler.records import Collective
from jaxviz.compiler.result import DryRun
from jaxviz.figures.hardware_text import Facts, hardware_facts, timing_facts
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.hosts import slices_text
from jaxviz.hardware.machine import Machine
from jaxviz.hardware.timing import Timing
from jaxviz.models.step import TrainingStep
from jaxviz.placement.devices import Roster
from jaxviz.text import count, duration, listed, size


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
