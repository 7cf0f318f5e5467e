"""From what a compile left to a judged `DryRun`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from jaxviz.compiler.context import Context
from jaxviz.compiler.dump import Dump, Totals
from jaxviz.compiler.findings import judge
from jaxviz.compiler.hlo import collectives, memory, touched, traffic, values, waiting, work
from jaxviz.compiler.hlo.module import UnreadableError, expecting
from jaxviz.compiler.hlo.program import Program
from jaxviz.compiler.records import Buffer
from jaxviz.compiler.result import DryRun

_SMALLEST_CONSTANT = 2**16  # Smaller ones are XLA's own scalars and tables.
_UNUSED = "reserved but unused at the peak (fragmentation and alignment)"


def read(dump: Dump, context: Context) -> DryRun:
    """Call this in the user's process, which alone has the text of notebook cells."""
    return _Reading(dump, context).result()


class _Reading:
    """A part that cannot be read is left out and named, so the rest of the result stands."""

    def __init__(self, dump: Dump, context: Context) -> None:
        self.dump, self.context = dump, context
        self.files: dict[str, str] = {}
        self.skipped: list[str] = []
        texts = (dump.whole, dump.partitioned, dump.finished)
        self.whole, self.partitioned, self.finished = (Program(x, self.files) for x in texts)
        self.fields: dict[str, Any] = {"collectives": (), "unread": ("the module as a whole",)}

    @contextmanager
    def _part(self, name: str) -> Iterator[None]:
        try:
            with expecting("its text is not consistent"):
                yield
        except UnreadableError as error:
            self.skipped.append(f"{name} ({error})")

    def result(self) -> DryRun:
        context, mesh = self.context, self.context.mesh
        with self._part("the collectives"):
            self._read_traffic()
        if self.whole:
            with self._part("the values"):
                self.fields["values"], unread = values.read(self.whole, mesh)
                self.skipped += unread
        with self._part("the FLOPs"):
            local = self.partitioned or (self.whole if mesh.size == 1 else None) or self.finished
            whole = self.whole if self.partitioned else Program("", {})
            self.fields["work"] = tuple(work.read(local, whole, mesh))
            self.fields["touched_bytes"] = touched.read(local)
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
            fit_unknown=context.fit_unknown,
            sources=self.files,
            **self.fields,
        )
        return replace(run, findings=judge(run))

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
            twins, self.whole, context.mesh, context.hardware, self.files, awaited, is_cpu=is_cpu
        )
        self.fields.update(collectives=tuple(found), unread=(*unread, *context.unread))

    def _paths(self) -> Sequence[str]:
        """The path of each parameter by its number. Tokens for effects come first."""
        context = self.context
        paths = context.placement.paths if context.parameters is None else context.parameters
        layout = re.search(r"entry_computation_layout=\{\((.*?)\)->", self.finished.module.header)
        return ["a token"] * (layout[1].count("token[") if layout else 0) + list(paths)

    def _read_memory(self) -> None:
        dump, context = self.dump, self.context
        totals, allocations, constants = dump.totals, [], []
        if dump.buffers:
            with self._part("the buffers"):
                allocations = memory.allocations(dump.buffers)
        totals = totals or memory.totals(allocations)
        with self._part("the constants"):
            constants = list(self._constants())
        elsewhere = sum(x.shard_bytes for x in context.placement if x.memory_kind != "device")
        hoisted = sum(leaf.shard_bytes for leaf in context.constants)
        totals = replace(totals, arguments=totals.arguments - elsewhere - hoisted)
        constant_bytes = sum(buffer.bytes for buffer in constants)
        self.fields.update(
            argument_bytes=totals.arguments,
            output_bytes=totals.outputs,
            temp_bytes=totals.temporaries,
            constant_bytes=constant_bytes,
        )
        buffers, gap = [*self._arguments(), *constants], "buffers that XLA did not list"
        if allocations and self.finished:
            with self._part("the peak"):
                # Before JAX 0.10 the live ranges are the end of the buffer assignment.
                schedule = memory.Schedule(
                    self.finished, allocations, dump.live_ranges or dump.buffers
                )
                held = totals.arguments + totals.outputs + constant_bytes
                self.fields["timeline"] = tuple(schedule.timeline(held))
                paths = self._paths()
                buffers += [*schedule.results(paths), *schedule.temporaries(paths)]
                gap = _UNUSED
        buffers += _gaps(buffers, totals, gap)
        self.fields["peak"] = tuple(sorted(buffers, key=lambda buffer: -buffer.bytes))

    def _arguments(self) -> Iterator[Buffer]:
        for leaf in self.context.placement:
            if leaf.info.device_bytes:
                shape = leaf.info.shard_shape
                yield Buffer("argument", leaf.path, leaf.shard_bytes, shape, leaf.dtype)

    def _constants(self) -> Iterator[Buffer]:
        for leaf in self.context.constants:
            yield Buffer("constant", leaf.path, leaf.shard_bytes, leaf.shape, leaf.dtype)
        program = self.finished or self.partitioned
        for computation, instruction in program.module:
            if instruction.opcode == "constant" and "[]" not in instruction.result:
                for array in instruction.arrays:
                    if array.nbytes >= _SMALLEST_CONSTANT:
                        place = program.sources.nearest(computation, instruction).place()
                        figures = (array.nbytes, array.shape, array.jax_dtype)
                        yield Buffer("constant", "constant", *figures, **place)


def _gaps(buffers: Sequence[Buffer], totals: Totals, name: str) -> Iterator[Buffer]:
    """What makes the buffers add up to XLA's totals."""
    padding = totals.arguments - sum(x.bytes for x in buffers if x.kind == "argument")
    if padding:
        yield Buffer("gap", "padding of the arguments", padding)
    listed = sum(x.bytes for x in buffers if x.kind not in ("argument", "constant"))
    if rest := totals.outputs + totals.temporaries - listed:
        yield Buffer("gap", name if rest > 0 else "listed above, but not in device memory", rest)
