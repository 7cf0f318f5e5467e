"""A device's memory, from XLA's buffer assignment and the live range of each buffer."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxviz.placement.records import Placement
from jaxviz.steps.dump import Totals
from jaxviz.steps.hlo import flow, program
from jaxviz.steps.hlo.flow import Spot, is_plumbing
from jaxviz.steps.hlo.module import UnreadableError, arrays_in, integers
from jaxviz.steps.hlo.program import Program
from jaxviz.steps.records import Array, Buffer, BufferKind, Moment

_ALLOCATION = re.compile(r"allocation \d+: size (\d+)(.*)")
_VALUE = re.compile(
    r" value: <\d+ ([\w.-]+)(?:\{([\d,]*)\})?.*?> \(size=(\d+),offset=(\d+)\): (.*)"
)
_SCHEDULED = re.compile(r"^    \d+:([\w.-]+)$", re.MULTILINE)
_RANGE = re.compile(r"^    ([\w.-]+)\{([\d,]*)\}:(\d+)-(\d+)$", re.MULTILINE)
_HOST_MEMORY = "color 5"
_SMALLEST_CONSTANT = 2**16  # Smaller ones are XLA's own scalars and tables.
_MOMENTS = 300  # Chosen: enough points to draw a timeline, and few enough to save.


@dataclass
class Stay:
    """One value's place in an allocation, and the positions between which it is alive."""

    name: str
    path: str
    size: int
    offset: int
    type: str
    start: int = 0
    end: int = -1
    successor: "Stay | None" = None  # What has the same place next, with no pause.


@dataclass
class Allocation:
    size: int
    flags: str
    stays: list[Stay] = field(default_factory=list)

    @property
    def kind(self) -> str:
        if ", parameter " in self.flags:
            return "argument"
        if "maybe-live-out" in self.flags:
            return "result"
        is_elsewhere = re.search(rf"constant|thread-local|{_HOST_MEMORY}\b", self.flags)
        return "" if is_elsewhere else "temporary"


@dataclass(frozen=True)
class PeakBuffers:
    """The results and temporaries that are alive at the peak, and memory through the step."""

    buffers: tuple[Buffer, ...]
    timeline: tuple[Moment, ...]


def argument_buffers(placement: Placement) -> Iterator[Buffer]:
    for leaf in placement:
        if leaf.info.device_bytes:
            yield Buffer("argument", leaf.path, leaf.shard_bytes, leaf.info.shard_shape, leaf.dtype)


def constant_buffers(program: Program) -> list[Buffer]:
    """The arrays that are embedded in the program. XLA's totals leave these out."""
    found = []
    for computation, instruction in program.module:
        if instruction.opcode == "constant" and "[]" not in instruction.result:
            for array in instruction.arrays:
                if array.nbytes >= _SMALLEST_CONSTANT:
                    found.append(constant_buffer(program, Spot(computation, instruction), array))
    return found


def constant_buffer(program: Program, spot: Spot, array: Array) -> Buffer:
    place = program.sources.first_use(spot.computation, spot.instruction).place()
    return Buffer("constant", "constant", array.nbytes, array.shape, array.jax_dtype, **place)


def with_gaps(buffers: Sequence[Buffer], totals: Totals, gap_name: str) -> tuple[Buffer, ...]:
    """The buffers, largest first, with the gaps that make them add up to XLA's totals."""
    gaps = []
    if padding := totals.arguments - sum(x.bytes for x in buffers if x.kind == "argument"):
        gaps.append(Buffer("gap", "padding of the arguments", padding))
    listed = sum(x.bytes for x in buffers if x.kind not in ("argument", "constant"))
    if rest := totals.outputs + totals.temporaries - listed:
        name = gap_name if rest > 0 else "listed, but not in device memory"
        gaps.append(Buffer("gap", name, rest))
    return tuple(sorted([*buffers, *gaps], key=lambda buffer: -buffer.bytes))


def read_peak(
    optimized: Program, assignment: str, live_ranges: str, paths: Sequence[str], held_bytes: int
) -> PeakBuffers:
    """`paths` names the program's parameters. `held_bytes` are there from start to end."""
    # Before JAX 0.10 the live ranges are the end of the buffer assignment.
    schedule = _Schedule(optimized, assignment, live_ranges or assignment)
    buffers = (*schedule.results(paths), *schedule.temporaries(paths))
    return PeakBuffers(buffers, tuple(schedule.timeline(held_bytes)))


def allocations(text: str) -> list[Allocation]:
    table = text.partition("\nTotal bytes used")[0]
    found: list[Allocation] = []
    for line in table.split("\n"):
        if value := _VALUE.fullmatch(line):
            name, path, size, offset, type = value.groups("")
            found[-1].stays.append(Stay(name, path, int(size), int(offset), type))
        elif allocation := _ALLOCATION.fullmatch(line):
            found.append(Allocation(int(allocation[1]), allocation[2]))
    return found


def checked_totals(assignment: str, live_ranges: str) -> Totals:
    """As `memory_analysis()` adds them up. Nothing marks the end of the list, so it is checked."""
    found, live_ranges = allocations(assignment), live_ranges or assignment
    if "(peak)" not in live_ranges:
        raise UnreadableError("the live ranges are missing or cut short")
    listed = {stay.name for allocation in found for stay in allocation.stays}
    alive = {name for name, *_ in _RANGE.findall(live_ranges)}
    if not assignment.endswith("\n") or not found or not alive <= listed:
        raise UnreadableError("the buffer assignment is cut short")
    kinds = ("argument", "result", "temporary")
    return Totals(*(sum(x.size for x in found if x.kind == kind) for kind in kinds))


class _Schedule:
    """The temporaries of a finished program through time."""

    def __init__(self, program: Program, assignment: str, live_ranges: str) -> None:
        found = allocations(assignment)
        self._program, self._allocations = program, found
        self._spots = {x.name: Spot(computation, x) for computation, x in program.module}
        self._order = _SCHEDULED.findall(live_ranges)
        ranges = {(n, path): (int(a), int(b)) for n, path, a, b in _RANGE.findall(live_ranges)}
        if not self._order or "(peak)" not in live_ranges:
            raise UnreadableError("live ranges that are cut short")
        self._stays: list[Stay] = []
        for allocation in found:
            if allocation.kind == "temporary":
                self._stays += _timed(allocation.stays, ranges)
        changes = np.zeros(len(self._order) + 2, np.int64)
        for stay in self._stays:
            changes[stay.start] += stay.size
            changes[stay.end + 1] -= stay.size
        self._alive = changes.cumsum()[: len(self._order)]
        self._peak = int(self._alive.argmax())
        self._running = list(self._read_running())
        self._phases = self._read_phases()

    def _read_running(self) -> Iterator[Spot]:
        """Newer versions of XLA schedule the elements of a tuple, but do not print them."""
        spot = next(iter(self._spots.values()))
        for name in self._order:
            yield (spot := self._spots.get(name, spot))

    def _read_phases(self) -> list[str]:
        """What XLA added has no name, and takes the phase of what ran before it."""
        phases, phase = [], ""
        for _, instruction, _ in self._running:
            if instruction.frame and instruction.opcode not in ("constant", "get-tuple-element"):
                phase = program.scope_and_phase(instruction.op_name.rpartition("/")[0])[1]
            phases.append(phase)
        return phases

    def timeline(self, held: int) -> Iterator[Moment]:
        """The fullest moment of each stretch. `held` is what is there from start to end."""
        length = len(self._order)
        for stretch in np.array_split(np.arange(length), min(length, _MOMENTS)):
            position = int(stretch[self._alive[stretch].argmax()])
            computation, instruction, _ = self._running[position]
            source = self._program.sources.nearest(computation, instruction).source
            yield Moment(
                position, held + int(self._alive[position]), self._phases[position], source
            )

    def temporaries(self, paths: Sequence[str]) -> Iterator[Buffer]:
        """Those alive at the peak. `paths` names the program's parameters."""
        for stay in self._stays:
            if stay.start <= self._peak <= stay.end:
                yield self._buffer("temporary", stay, paths)

    def results(self, paths: Sequence[str]) -> Iterator[Buffer]:
        """A result has its memory from the start. XLA may keep temporaries there until then."""
        positions = {name: position for position, name in enumerate(self._order)}
        for allocation in self._allocations:
            if allocation.kind == "result":
                whole = [stay for stay in allocation.stays if stay.size == allocation.size]
                stay = max(whole, key=lambda stay: positions.get(stay.name, -1))
                yield self._buffer("result", stay, paths)

    def _spot(self, stay: Stay) -> Spot:
        return self._spots[stay.name]._replace(path=tuple(integers(stay.path)))

    def _buffer(self, kind: BufferKind, stay: Stay, paths: Sequence[str]) -> Buffer:
        module, sources = self._program.module, self._program.sources
        if stay.type.startswith("("):
            return Buffer(kind, "a table of pointers", stay.size)
        [array] = arrays_in(stay.type)
        spot = self._spot(stay)
        trail = list(flow.backwards(module, spot))
        if trail[-1].instruction.opcode == "broadcast" and stay.successor:
            # A scan starts with zeros. They belong to the line that fills them.
            later = self._spot(stay.successor)
            if later.instruction.opcode == "parameter":
                spot, trail = later, list(flow.backwards(module, later))
        computation, maker, _ = sources.maker(spot)
        where = sources.nearest(computation, maker)
        name = (
            program.operation_of(maker.op_name) if maker.op_name else trail[-1].instruction.opcode
        )
        last = trail[-1]
        if last.instruction.opcode.startswith("all-gather"):
            name = "all-gather"
        elif last.computation.name == module.entry and last.instruction.opcode == "parameter":
            name = f"a copy of {paths[int(last.instruction.inside)]}"
        elif kind == "temporary" and where.phase == "forward":
            is_stacked = any(_is_stacking(earlier) for earlier in trail)
            if is_stacked or self._phases[min(stay.end, len(self._phases) - 1)] == "backward":
                kind = "saved"
        buffer = Buffer(kind, name, stay.size, array.shape, array.jax_dtype)
        return replace(buffer, **where.place())


def _is_stacking(spot: Spot) -> bool:
    instruction = spot.instruction
    is_update = instruction.opcode == "dynamic-update-slice"
    return is_update and (is_plumbing(instruction) or not instruction.frame)


def _timed(stays: list[Stay], ranges: dict[tuple[str, str], tuple[int, int]]) -> Iterator[Stay]:
    """XLA counts a value and the one that overwrites it both. Here the earlier ends first."""
    at_offset = defaultdict(list)
    for stay in stays:
        if (stay.name, stay.path) in ranges:
            stay.start, stay.end = ranges[stay.name, stay.path]
            at_offset[stay.offset].append(stay)
    for sharing in at_offset.values():
        sharing.sort(key=lambda stay: (stay.start, stay.end))
        for stay, following in itertools.pairwise(sharing):
            if stay.end >= following.start:
                following.end = max(following.end, stay.end)
                stay.end, stay.successor = following.start - 1, following
        yield from sharing
