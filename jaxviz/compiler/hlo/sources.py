"""The place in the user's program that an instruction came from."""

import linecache
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from jaxviz.compiler.hlo import flow, scopes
from jaxviz.compiler.hlo.flow import Spot, is_plumbing
from jaxviz.compiler.hlo.module import Computation, Instruction, Module, integers, unquoted
from jaxviz.compiler.records import Where

_COMPILER, _PACKAGE = Path(__file__).parents[1:3]
_STEPS = 8
_DEEPEST = 1000
_HANDS_ON = flow.REDUCTIONS | {"fusion", "call", "tuple", "get-tuple-element", "parameter"}
_HANDS_ON |= {"transpose", "bitcast", "async-start", "async-done", "all-reduce-done"}
Line = tuple[str, int]


class Sources:
    """Locates one module's instructions. `files` gathers the text of the files that it names."""

    def __init__(self, module: Module, files: dict[str, str]) -> None:
        self.module, self._files = module, files
        self._stack = cache(self._read_stack)
        self._file = cache(self._read_file)
        self._around = cache(self._read_around)
        self._line = cache(self._read_line)

    def own(self, computation: Computation, instruction: Instruction) -> Where:
        """From the instruction's own metadata."""
        path, frames = self._with_callers(computation, instruction)
        scope, phase = scopes.scope_and_phase(path.rpartition("/")[0])
        return Where(stack=self._stack(frames), scope=scope, phase=phase)

    def name(self, computation: Computation, instruction: Instruction) -> str:
        """The instruction's `op_name`, after those of the calls around it."""
        return self._with_callers(computation, instruction)[0]

    def nearest(self, computation: Computation, instruction: Instruction) -> Where:
        """An instruction that has no line takes a neighbour's."""
        for neighbour in _neighbours(computation, instruction):
            if (
                neighbour.frame
                and neighbour.op_name
                and (where := self.own(computation, neighbour)).stack
            ):
                return where
        return self.own(computation, instruction)

    def first_use(self, computation: Computation, constant: Instruction) -> Where:
        """A constant has no line, or that of the whole step."""
        for spot, user, _ in flow.uses(self.module, Spot(computation, constant)):
            if user and (where := self.nearest(spot.computation, user)).stack:
                return where
        return self.nearest(computation, constant)

    def maker(self, spot: Spot) -> Spot:
        """What computed a buffer's contents, rather than the loop or the copy that stored them."""
        fallback = spot
        for earlier in flow.backwards(self.module, spot):
            instruction = earlier.instruction
            if not (instruction.frame and instruction.op_name):
                continue
            if instruction.opcode not in _HANDS_ON and not is_plumbing(instruction):
                return earlier
            if not fallback.instruction.op_name or is_plumbing(fallback.instruction):
                fallback = earlier
        return fallback

    def _with_callers(
        self, computation: Computation, instruction: Instruction
    ) -> tuple[str, tuple[int, ...]]:
        """Inside a call that is not inlined yet, names and frames start from that call."""
        path, frames = self._around(computation.name)
        if not path or instruction.op_name.startswith(path.partition("/")[0]):
            return instruction.op_name, (instruction.frame,)
        return f"{path}/{instruction.op_name}", (*frames, instruction.frame)

    def _read_around(self, name: str) -> tuple[str, tuple[int, ...]]:
        if name not in self.module.callers:
            return "", ()
        computation, caller = self.module.callers[name]
        if caller.opcode == "call" and caller.op_name:
            return self._with_callers(computation, caller)
        return self._around(computation.name)

    def _read_stack(self, frames: tuple[int, ...]) -> tuple[str, ...]:
        lines = [line for frame in frames for line in reversed(list(self._lines(frame)))]
        own = [line for line in lines if self._file(line[0])[1]] or lines[-1:]
        labels = [f"{self._file(file)[0]}:{number}" for file, number in own]
        # Each transformation repeats the frames around it.
        outer = [label for label in dict.fromkeys(labels) if label != labels[-1]]
        return (*outer, *labels[-1:])

    def _lines(self, frame: int) -> Iterator[Line]:
        """From the innermost call outwards, as far as the function that was compiled."""
        for _ in range(_DEEPEST):
            if frame not in self.module.tables["StackFrames"]:
                return
            line, frame = self._line(frame)
            if line is None:
                return
            yield line

    def _read_line(self, frame: int) -> tuple[Line | None, int]:
        """A frame's line and its parent. There is no line for the dry run's own call."""
        tables = self.module.tables
        location, parent = integers(tables["StackFrames"][frame])
        file_id, _, number, *_ = integers(tables["FileLocations"][location])
        file = unquoted(tables["FileNames"][file_id])
        # The first frame has no parent. If XLA prints 1 for it, every parent's id is 1 too high.
        parent = min(parent - integers(tables["StackFrames"][1])[1], frame - 1)
        return None if file.startswith(f"{_COMPILER}/") else (file, number), parent

    def _read_file(self, file: str) -> tuple[str, bool]:
        """A file's label, and whether it is the user's."""
        label, is_own = _readable(file), not _is_library(Path(file))
        # A dump can name any file, so only Python source is opened.
        is_source = file in linecache.cache or (file.endswith(".py") and Path(file).is_file())
        if is_own and is_source:
            self._files[label] = "".join(linecache.getlines(file))
        return label, is_own


def _neighbours(computation: Computation, start: Instruction) -> Iterator[Instruction]:
    """`start`, then what it was made from, then what is made from it."""
    # A weight that a scan slices has the scan's line. The line that uses it says more.
    if not is_plumbing(start):
        yield (earlier := start)
        for _ in range(_STEPS):
            if not earlier.operands or earlier.operands[0] not in computation.instructions:
                break
            yield (earlier := computation[earlier.operands[0]])
    later = start
    for _ in range(_STEPS):
        if not computation.users[later.name]:
            break
        later = computation.users[later.name][0]
        if not is_plumbing(later):
            yield later
    yield start


def _is_library(file: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed and not file.is_relative_to(_PACKAGE)


def _readable(file: str) -> str:
    """The file's name, or for a notebook cell a label such as "Cell In[3]"."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    cell = shell and shell.compile.format_code_name(file)
    return " ".join(cell) if cell else file
