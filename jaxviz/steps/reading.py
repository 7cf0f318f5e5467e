"""From XLA's texts to a judged run, whether a dry run made them or a real job dumped them."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from jaxviz import limits
from jaxviz.checks.report import Finding
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.placement.records import Placement, with_step_roles
from jaxviz.steps import dump, redaction, source_text
from jaxviz.steps.dump import CPU, CUDA, Dump, DumpContext, Totals
from jaxviz.steps.findings import judge
from jaxviz.steps.findings.evidence import Evidence
from jaxviz.steps.hlo import collectives, live_ranges, values, work
from jaxviz.steps.hlo.flow import Spot
from jaxviz.steps.hlo.module import Module, UnreadableError, expecting
from jaxviz.steps.hlo.program import Program, is_library
from jaxviz.steps.records import Array, Buffer
from jaxviz.steps.run import DryRun
from jaxviz.steps.source_text import Code, split
from jaxviz.text import listed

UNLISTED = "buffers that XLA did not list"
UNUSED = "reserved but unused at the peak (fragmentation and alignment)"
_SMALLEST_CONSTANT = 2**16  # Smaller ones are XLA's own scalars and tables.


def argument_buffers(placement: Placement) -> Iterator[Buffer]:
    for leaf in placement:
        if leaf.info.device_bytes:
            yield Buffer("argument", leaf.path, leaf.shard_bytes, leaf.info.shard_shape, leaf.dtype)


def constant_buffers(program: Program) -> Iterator[Buffer]:
    """XLA's totals leave these out."""
    for computation, instruction in program.module:
        if instruction.opcode == "constant" and "[]" not in instruction.result:
            for array in instruction.arrays:
                if array.nbytes >= _SMALLEST_CONSTANT:
                    yield constant_buffer(program, Spot(computation, instruction), array)


def constant_buffer(program: Program, spot: Spot, array: Array) -> Buffer:
    place = program.sources.first_use(spot.computation, spot.instruction).place()
    return Buffer("constant", "constant", array.nbytes, array.shape, array.jax_dtype, **place)


def completed_buffers(buffers: Sequence[Buffer], totals: Totals, gap: str) -> tuple[Buffer, ...]:
    """Largest first, with what makes them add up to XLA's totals."""
    gaps = []
    if padding := totals.arguments - sum(x.bytes for x in buffers if x.kind == "argument"):
        gaps.append(Buffer("gap", "padding of the arguments", padding))
    listed = sum(x.bytes for x in buffers if x.kind not in ("argument", "constant"))
    if rest := totals.outputs + totals.temporaries - listed:
        gaps.append(Buffer("gap", gap if rest > 0 else "listed, but not in device memory", rest))
    return tuple(sorted([*buffers, *gaps], key=lambda buffer: -buffer.bytes))


def read(dump: Dump, context: DumpContext) -> DryRun:
    """Call this in the user's process, which alone has the text of notebook cells."""
    return _Reading(dump, context).result()


class _Reading:
    """A part that cannot be read is left out and named, so the rest of the result stands."""

    def __init__(self, dump: Dump, context: DumpContext) -> None:
        self.dump, self.context = dump, context
        self.files: dict[str, str] = {}
        self.unknown: dict[str, str] = {}
        self.evidence = Evidence(
            has_remat="rematted_computation" in dump.optimized,
            has_loop=bool(re.search(r"transpose\([^\"]*/while", dump.optimized)),
        )
        texts = (dump.pre_spmd, dump.post_spmd, dump.optimized)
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
            self.fields["work"] = tuple(work.read_work(self.local, whole, mesh))
        with self._part("the scans"):
            self.evidence.scanned_axes = work.scanned_axes(whole, mesh)
        with self._part("the bytes that pass through memory", "touched_bytes"):
            self.fields["touched_bytes"] = work.memory_traffic(self.local)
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
            workload=context.workload,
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
        final, unread = collectives.read_transfers(self.finished or self.partitioned, devices)
        early = collectives.read_transfers(self.partitioned, devices)[0]
        twins = collectives.pair_transfers(final, early)
        is_cpu = context.compiler == "cpu"
        # A collective is known by its twin in the partitioned program, if it has one.
        unpaired = [twin for transfer, twin in twins.items() if twin is transfer]
        awaited = collectives.between_matmuls(self.partitioned.module) if twins else set()
        if unpaired:
            awaited |= collectives.between_matmuls(self.finished.module)
        found = collectives.describe_transfers(
            twins, self.whole, context.mesh, context.hardware, awaited, is_cpu=is_cpu
        )
        self.fields.update(collectives=tuple(found.values()), unread=(*unread, *context.unread))
        self.evidence.gathers = list(
            collectives.read_gathers(found, self.whole, context.mesh, self._paths)
        )

    def _read_values(self) -> None:
        self.fields["values"], unread = values.read_values(self.whole, self.context.mesh)
        self.evidence.skipped += unread
        self.evidence.whole_random = values.whole_random(self.whole)
        self.evidence.closed_over = {math.prod(x.shape) for x in constant_buffers(self.whole)}

    @cached_property
    def _hoisted(self) -> list[Spot]:
        """Newer versions of JAX pass closed-over arrays as parameters, before the arguments."""
        parameters = values.read_parameters(self.local.module)
        arrays = [spot for spot in parameters if not spot.type.startswith("token")]
        return arrays[: max(0, len(arrays) - len(self.context.placement))]

    @cached_property
    def _paths(self) -> Sequence[str]:
        """The path of each parameter by its number. The arguments come last."""
        paths = self.context.placement.paths
        others = len(values.read_parameters(self.local.module)) - len(paths)
        return [*["a closed-over array"] * others, *paths]

    def _read_donations(self) -> None:
        context, evidence, module = self.context, self.evidence, self.local.module
        aliases = values.read_aliases(self.finished.module)
        reused = {self._paths[number] for number in aliases.values()}
        evidence.results = values.read_results(self.local, aliases)
        for path, parameter in zip(self._paths, values.read_parameters(module), strict=True):
            if path in context.donated and path not in reused:
                evidence.unreused.append(path)
            elif path not in context.successors:
                continue
            evidence.updates[path] = values.updates(module, parameter, evidence.results)

    def _read_memory(self) -> None:
        dump, placement = self.dump, self.context.placement
        totals = dump.totals or Totals(0, 0, 0)
        constants, hoisted = [], []
        with self._part("the constants", "memory"):
            hoisted = [constant_buffer(self.local, x, x.array) for x in self._hoisted]
            constants = [*hoisted, *constant_buffers(self.finished)]
        if self.evidence.closed_over is not None:
            self.evidence.closed_over |= {math.prod(buffer.shape) for buffer in hoisted}
        elsewhere = sum(x.shard_bytes for x in placement if x.memory_kind != "device")
        elsewhere += sum(buffer.bytes for buffer in hoisted)
        totals = replace(totals, arguments=totals.arguments - elsewhere)
        constant_bytes = sum(buffer.bytes for buffer in constants)
        buffers, gap = [*argument_buffers(placement), *constants], UNLISTED
        if dump.buffers and self.finished:
            with self._part("the peak"):
                # Before JAX 0.10 the live ranges are the end of the buffer assignment.
                schedule = live_ranges.Schedule(
                    self.finished, dump.buffers, dump.live_ranges or dump.buffers
                )
                buffers += [*schedule.results(self._paths), *schedule.temporaries(self._paths)]
                gap = UNUSED
                held = totals.arguments + totals.outputs + constant_bytes
                self.fields["timeline"] = tuple(schedule.timeline(held))
        self.fields.update(
            argument_bytes=totals.arguments,
            output_bytes=totals.outputs,
            temp_bytes=totals.temporaries,
            constant_bytes=constant_bytes,
            peak=completed_buffers(buffers, totals, gap),
        )


_FINISHED = re.compile(r"(module_\d+\.(.+?)\.)(?:([\w.]*?)_)?after_optimizations\.txt")
_FLAGS = "XLA_FLAGS='--xla_dump_to=FOLDER --xla_dump_hlo_pass_re=spmd-partitioning'"
_RIVALS_SHARE = 0.25


def read_dump(
    folder: str | PathLike[str],
    *,
    hardware: HardwareLike = None,
    module: str | None = None,
    sources: str | PathLike[str] | None = None,
) -> DryRun:
    """Read what XLA dumped while a real job compiled its step. Nothing is compiled or executed.

    Start the job with `XLA_FLAGS='--xla_dump_to=FOLDER --xla_dump_hlo_pass_re=spmd-partitioning'`.
    Without the second flag the result has no `values`, and says which checks it left out.

    Args:
        folder: The folder that was given to `--xla_dump_to`.
        hardware: A preset's name or a `Hardware`. Needed for `fits` and for times.
        module: The jitted function's name, such as "train_step", or its number in the file names.
            By default, the largest program. Of several with one name, the last compiled.
        sources: The folder of the job's code, such as ".". Source text is read only from under
            it. A dump can name any file, so by default none is read.

    Returns:
        The `Report` that `jv.dry_run` gives.

    Example:
        >>> lowered = jax.jit(jnp.sin).lower(np.ones(64, "float32"))
        >>> _ = lowered.compile({"xla_dump_to": "dump"})
        >>> jv.read_dump("dump").argument_bytes
        256
    """
    held = as_hardware(hardware)
    root = None if sources is None else Path(sources).expanduser()
    if root and not root.is_dir():
        raise NotADirectoryError(f"sources is {root}, which is no folder. Give that of the code.")
    file, notes = _chosen(Path(folder).expanduser(), module)
    fix = "Scan over the layers, or dump without large constants."
    limits.require(file.stat().st_size, limits.DUMP_BYTES, "bytes of one program", fix)
    try:
        with expecting("its text is not consistent"):
            texts, context = _opened(file, held)
    except UnreadableError as error:
        raise ValueError(
            f"{file} and the files beside it cannot be read as an XLA dump: {error}. If the job "
            "was stopped while it compiled, or the copy is incomplete, dump or copy it again."
        ) from None
    read_sources = partial(source_text.read_under, root)
    context = replace(context, findings=[*notes, *context.findings], read_sources=read_sources)
    run = read(texts, context)
    if run.sources:
        return run
    cause = "None of its source files is in the given folder" if root else "No source was read"
    fix = "give the folder of the job's code as sources= or --sources"
    return replace(run, note=f"{run.note} {cause}: to see the text of each line, {fix}.")


def _chosen(folder: Path, module: str | int | None) -> tuple[Path, list[Finding]]:
    """The file of one finished program, and a note if another might have been meant."""
    if not folder.exists():
        raise FileNotFoundError(f"There is no folder {folder}. Pass the one in --xla_dump_to.")
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file. Pass the folder that --xla_dump_to named.")
    candidates = sorted(folder.glob("*after_optimizations.txt"))
    files = {x: found for x in candidates if (found := _FINISHED.fullmatch(x.name)) and x.is_file()}
    if not files:
        raise ValueError(
            f"{folder} holds no finished XLA program (module_*after_optimizations.txt). Run the "
            f"job with {_FLAGS} until its step has compiled, and with the compilation cache off."
        )
    names = {file: found[2].removeprefix("jit_") for file, found in files.items()}
    sizes = {file: file.stat().st_size for file in files}
    by_size = sorted(files, key=lambda file: -sizes[file])
    wanted = names[by_size[0]] if module is None else str(module).strip().removeprefix("jit_")
    number = f"module_{wanted.removeprefix('module_').zfill(4)}."
    matches = [file for file in files if names[file] == wanted or file.name.startswith(number)]
    if not matches:
        known = list(dict.fromkeys(repr(names[file]) for file in by_size))
        raise ValueError(f"{folder} has no program {module!r}. It has {listed(known, most=8)}.")
    pool = by_size if module is None else matches
    least = max(sizes[file] for file in pool) * _RIVALS_SHARE
    large = [file for file in pool if sizes[file] >= least]
    chosen = max(file for file in matches if file in large)
    rivals = [files[file][1].rstrip(".") for file in large if file != chosen]
    if not rivals:
        return chosen, []
    message = f"This is {files[chosen][1].rstrip('.')}. The folder also holds {listed(rivals)}."
    fix = "to read another, pass its name or its number as module=."
    return chosen, [Finding("partly-checked", "note", (), message, fix)]


def _opened(file: Path, hardware: Hardware | None) -> tuple[dump.Dump, DumpContext]:
    prefix, _, backend = _FINISHED.findall(file.name)[0]
    for text in file.parent.glob("*.txt"):
        if text.name.startswith(prefix) and not text.stat().st_size:
            raise UnreadableError(f"{text.name} is cut short")
    texts = dump.read_folder(file.parent, module=prefix)
    before = file.with_name(f"{prefix}before_optimizations.txt")
    if not before.is_file():
        raise UnreadableError(f"{before.name} is missing")
    given = _whole(before.read_text("utf-8", errors="replace"), "before optimisation")
    finished = _whole(texts.optimized, "after optimisation")
    mesh = values.mesh_of(given)
    propagated = None
    if texts.post_spmd:
        _whole(texts.post_spmd, "after partitioning")
        propagated = _whole(texts.pre_spmd, "before partitioning")
    elif mesh.size > 1:  # Its values have no shardings yet.
        texts = replace(texts, pre_spmd="")
    found = values.read_arguments(given, propagated, finished, mesh)
    compiler = {"cpu": CPU, "gpu": CUDA}.get(backend.rpartition("_")[2], "other")
    fit_unknown = ""
    if not texts.buffers:  # Without it, the temporaries would count as zero.
        raise UnreadableError("the buffer assignment is missing")
    if compiler == "other":
        fit_unknown = "Only the memory of the CPU and CUDA compilers is known to be read right."
    totals = live_ranges.checked_totals(texts.buffers, texts.live_ranges)
    context = DumpContext(
        placement=with_step_roles(found.placement, found.donated or found.successors),
        mesh=mesh,
        hardware=hardware,
        compiler=compiler,
        target=backend.removesuffix("_gpu"),
        note=f"Read from the dump of {prefix.rstrip('.')}.",
        findings=list(_left_out(fit_unknown, has_values=bool(texts.pre_spmd))),
        donated=found.donated,
        successors={x: leaf for x, leaf in found.successors.items() if x in found.donated},
        fit_unknown=fit_unknown,
    )
    return replace(texts, totals=totals), context


def _whole(text: str, when: str) -> Module:
    if not text.startswith("HloModule "):
        raise UnreadableError(f"the program {when} is not HLO text")
    if not (module := Module.parse(text)).entry:
        raise UnreadableError(f"the program {when} is cut short")
    return module


def _left_out(fit_unknown: str, *, has_values: bool) -> Iterator[Finding]:
    if not has_values:
        message = (
            "The dump lacks the program around partitioning, so there are no values and repeated "
            "work was not looked for. Collectives that XLA merged share one line, and the CPU "
            "compiler's are widened from bf16 and have no reduce-scatter."
        )
        yield Finding("partly-checked", "note", (), message, f"run the job with {_FLAGS}.")
    if fit_unknown:
        fix = "take the memory from the job's own memory_analysis()."
        yield Finding("partly-checked", "note", (), fit_unknown, fix)
