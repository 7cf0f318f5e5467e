"""From what a compile left to a judged `DryRun`."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxviz.compiler import footprint, redaction
from jaxviz.compiler.code import Code, split
from jaxviz.compiler.context import Context
from jaxviz.compiler.dump import Dump, Totals
from jaxviz.compiler.evidence import Evidence
from jaxviz.compiler.findings import judge
from jaxviz.compiler.hlo import (
    collectives,
    gathers,
    memory,
    signature,
    touched,
    traffic,
    values,
    waiting,
    work,
)
from jaxviz.compiler.hlo.flow import Spot
from jaxviz.compiler.hlo.module import UnreadableError, expecting
from jaxviz.compiler.hlo.program import Program
from jaxviz.compiler.hlo.sources import is_library
from jaxviz.compiler.result import DryRun


def read(dump: Dump, context: Context) -> DryRun:
    """Call this in the user's process, which alone has the text of notebook cells."""
    return _Reading(dump, context).result()


class _Reading:
    """A part that cannot be read is left out and named, so the rest of the result stands."""

    def __init__(self, dump: Dump, context: Context) -> None:
        self.dump, self.context = dump, context
        self.files: dict[str, str] = {}
        self.unknown: dict[str, str] = {}
        self.evidence = Evidence(
            has_remat="rematted_computation" in dump.finished,
            has_loop=bool(re.search(r"transpose\([^\"]*/while", dump.finished)),
        )
        texts = (dump.whole, dump.partitioned, dump.finished)
        self.whole, self.partitioned, self.finished = (Program(x, self.files) for x in texts)
        # One device's program, as close to what the user wrote as there is.
        self.local = self.partitioned or (context.mesh.size == 1 and self.whole) or self.finished
        self.fields: dict[str, Any] = {"collectives": (), "unread": ("the module as a whole",)}

    @contextmanager
    def _part(self, name: str, total: str = "") -> Iterator[None]:
        """`total` is the figure that is unknown without this part."""
        try:
            with expecting("its text is not consistent"):
                yield
        except UnreadableError as error:
            self.evidence.skipped.append(f"{name} ({error})")
            if total:
                self.unknown[total] = f"Could not read {name} ({error})."

    def result(self) -> DryRun:
        context, mesh = self.context, self.context.mesh
        with self._part("the collectives"):
            self._read_traffic()
        if self.whole:
            with self._part("the values"):
                self._read_values()
        whole = self.whole if self.partitioned else Program("", {})
        with self._part("the FLOPs", "flops"):
            if not self.local or self.local.module.unparsed:
                raise UnreadableError("not all of the program is HLO of a known form")
            self.fields["work"] = tuple(work.read(self.local, whole, mesh))
        with self._part("the scans"):
            self.evidence.scanned_axes = work.scanned_axes(whole, mesh)
        with self._part("the bytes that pass through memory", "touched_bytes"):
            self.fields["touched_bytes"] = touched.read(self.local)
        if context.donated or context.successors:
            with self._part("the donations"):
                self._read_donations()
        self._read_memory()
        run = DryRun(
            context.findings,
            placement=context.placement,
            mesh=mesh,
            hardware=context.hardware,
            compiler=context.compiler,
            target=context.target,
            note=context.note,
            training=context.training,
            fit_unknown=context.fit_unknown or self.unknown.get("memory", ""),
            unknown=self.unknown,
            **self.fields,
        )
        run = self._with_text(run)
        run = replace(run, findings=judge(run, context, self.evidence))
        return redaction.with_relative_names(run, self.files)

    def _with_text(self, run: DryRun) -> DryRun:
        """Only the user's files that some record names are opened."""
        named = {split(line)[0] for stack in redaction.stacks(run) for line in stack}
        files = {x: self.files[x] for x in sorted(named) if not is_library(Path(self.files[x]))}
        texts = self.context.read_sources(files.values())
        code = Code({label: texts[file] for label, file in files.items() if texts.get(file)})
        sent = tuple(replace(x, code=code.text(x.source).strip()) for x in run.collectives)
        return replace(run, sources=dict(code.sources), functions={}, collectives=sent)

    def _read_traffic(self) -> None:
        context, devices = self.context, self.context.mesh.size
        final, unread = collectives.read(self.finished or self.partitioned, devices)
        early = collectives.read(self.partitioned, devices)[0]
        twins = traffic.paired(final, early)
        is_cpu = context.compiler == "cpu"
        # A collective is known by its twin in the partitioned program, if it has one.
        unpaired = [twin for transfer, twin in twins.items() if twin is transfer]
        awaited = waiting.between_matmuls(self.partitioned.module) if twins else set()
        if unpaired:
            awaited |= waiting.between_matmuls(self.finished.module)
        found = traffic.described(
            twins, self.whole, context.mesh, context.hardware, awaited, is_cpu=is_cpu
        )
        self.fields.update(collectives=tuple(found.values()), unread=(*unread, *context.unread))
        self.evidence.gathers = list(gathers.read(found, self.whole, context.mesh, self._paths))

    def _read_values(self) -> None:
        self.fields["values"], unread = values.read(self.whole, self.context.mesh)
        self.evidence.skipped += unread
        self.evidence.whole_random = values.whole_random(self.whole)
        self.evidence.closed_over = {math.prod(x.shape) for x in footprint.constants(self.whole)}

    @cached_property
    def _hoisted(self) -> list[Spot]:
        """Newer versions of JAX pass closed-over arrays as parameters, before the arguments."""
        parameters = signature.parameters(self.local.module)
        arrays = [spot for spot in parameters if not spot.type.startswith("token")]
        return arrays[: max(0, len(arrays) - len(self.context.placement))]

    @cached_property
    def _paths(self) -> Sequence[str]:
        """The path of each parameter by its number. The arguments come last."""
        paths = self.context.placement.paths
        others = len(signature.parameters(self.local.module)) - len(paths)
        return [*["a closed-over array"] * others, *paths]

    def _read_donations(self) -> None:
        context, evidence, module = self.context, self.evidence, self.local.module
        aliases = signature.aliases(self.finished.module)
        reused = {self._paths[number] for number in aliases.values()}
        evidence.results = signature.results(self.local, aliases)
        for path, parameter in zip(self._paths, signature.parameters(module), strict=True):
            if path in context.donated and path not in reused:
                evidence.unreused.append(path)
            elif path not in context.successors:
                continue
            evidence.updates[path] = signature.updates(module, parameter, evidence.results)

    def _read_memory(self) -> None:
        dump, placement = self.dump, self.context.placement
        totals = dump.totals or Totals(0, 0, 0)
        constants, hoisted = [], []
        with self._part("the constants", "memory"):
            hoisted = [footprint.constant(self.local, x, x.array) for x in self._hoisted]
            constants = [*hoisted, *footprint.constants(self.finished)]
        if self.evidence.closed_over is not None:
            self.evidence.closed_over |= {math.prod(buffer.shape) for buffer in hoisted}
        elsewhere = sum(x.shard_bytes for x in placement if x.memory_kind != "device")
        elsewhere += sum(buffer.bytes for buffer in hoisted)
        totals = replace(totals, arguments=totals.arguments - elsewhere)
        constant_bytes = sum(buffer.bytes for buffer in constants)
        buffers, gap = [*footprint.arguments(placement), *constants], footprint.UNLISTED
        if dump.buffers and self.finished:
            with self._part("the peak"):
                # Before JAX 0.10 the live ranges are the end of the buffer assignment.
                schedule = memory.Schedule(
                    self.finished, dump.buffers, dump.live_ranges or dump.buffers
                )
                buffers += [*schedule.results(self._paths), *schedule.temporaries(self._paths)]
                gap = footprint.UNUSED
                held = totals.arguments + totals.outputs + constant_bytes
                self.fields["timeline"] = tuple(schedule.timeline(held))
        self.fields.update(
            argument_bytes=totals.arguments,
            output_bytes=totals.outputs,
            temp_bytes=totals.temporaries,
            constant_bytes=constant_bytes,
            peak=footprint.completed(buffers, totals, gap),
        )
