"""The place in the user's program that an instruction came from."""

import re
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from jaxviz.compiler.code import shared_callers
from jaxviz.compiler.hlo import flow, scopes
from jaxviz.compiler.hlo.flow import Spot, is_plumbing
from jaxviz.compiler.hlo.module import Computation, Instruction, Module, integers, unquoted
from jaxviz.compiler.records import Where

_COMPILER, _PACKAGE = Path(__file__).parents[1:3]
_STEPS = 8
_DEEPEST = 1000
_JITTED = re.compile(r"\bjit\(([^()]*)\)")
_HANDS_ON = flow.REDUCTIONS | {"fusion", "call", "tuple", "get-tuple-element", "parameter"}
_HANDS_ON |= {"transpose", "bitcast", "async-start", "async-done", "all-reduce-done"}


class Frame(NamedTuple):
    file: str
    number: int
    function: str


class Sources:
    """Locates one module's instructions. `files` gathers each file that it names, by its label."""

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
        inner_jits = frozenset(_JITTED.findall(path.partition("/")[2]))
        return Where(stack=self._stack(frames, inner_jits), scope=scope, phase=phase)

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

    def _read_stack(self, frames: tuple[int, ...], inner_jits: frozenset[str]) -> tuple[str, ...]:
        lines = [line for frame in frames for line in self._inside_step(frame, inner_jits)]
        own = [line for line in lines if self._file(line.file)[1]] or lines[-1:]
        labels = [f"{self._file(line.file)[0]}:{line.number}" for line in own]
        # Each transformation repeats the frames around it.
        outer = [label for label in dict.fromkeys(labels) if label != labels[-1]]
        return (*outer, *labels[-1:])

    def _inside_step(self, frame: int, inner_jits: frozenset[str]) -> tuple[Frame, ...]:
        """A call stack without the launcher: the lines that led to the step being traced.

        XLA keeps the whole Python stack, and nothing in it marks where the step starts.
        """
        frames, start = self._frames(frame)
        if start == "dry run":
            return frames
        # JAX 0.9 gives an inner jit the stack of its first trace, even one outside the step.
        for names in ({self._step_name}, set(map(_plain, inner_jits))):
            for depth, line in enumerate(frames):
                if _plain(line.function.rpartition(".")[2]) in names:
                    return frames[depth:]
        if inner_jits and start == "script":  # One of JAX's own, such as jnp.where, has no frame.
            return ()
        return tuple(line for line in frames if line not in self._launcher)

    @cached_property
    def _step_name(self) -> str:
        """JAX names a module after the jitted function."""
        return _plain(self.module.header.partition(",")[0].partition("_")[2])

    @cached_property
    def _launcher(self) -> tuple[Frame, ...]:
        """For a stack in which no function has the step's name, as with a callable object."""
        frames = {x.frame for _, x in self.module if x.frame}
        return shared_callers(self._frames(frame)[0] for frame in frames)

    def _frames(self, frame: int) -> tuple[tuple[Frame, ...], Literal["dry run", "script", ""]]:
        """Outermost first, and what they start below. That is "" if JAX cut the stack short."""
        found: list[Frame] = []
        while frame in self.module.tables["StackFrames"] and len(found) < _DEEPEST:
            line, frame = self._line(frame)
            if line.file.startswith(f"{_COMPILER}/"):
                return tuple(reversed(found)), "dry run"
            if line.function == "<module>":
                return tuple(reversed(found)), "script"
            found.append(line)
        return tuple(reversed(found)), ""

    def _read_line(self, frame: int) -> tuple[Frame, int]:
        """A frame and its parent's id."""
        tables = self.module.tables
        location, parent = integers(tables["StackFrames"][frame])
        file_id, function_id, number, *_ = integers(tables["FileLocations"][location])
        file, function = tables["FileNames"][file_id], tables["FunctionNames"][function_id]
        # The first frame has no parent. If XLA prints 1 for it, every parent's id is 1 too high.
        parent = min(parent - integers(tables["StackFrames"][1])[1], frame - 1)
        return Frame(unquoted(file), number, unquoted(function)), parent

    def _read_file(self, file: str) -> tuple[str, bool]:
        """A file's label, and whether it is the user's."""
        self._files[label := _readable(file)] = file
        return label, not is_library(Path(file))


def _plain(name: str) -> str:
    """XLA makes "_lambda" of "<lambda>"."""
    return re.sub(r"[\W_]", "", name)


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


def is_library(file: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed and not file.is_relative_to(_PACKAGE)


def _readable(file: str) -> str:
    """The file's name, or for a notebook cell a label such as "Cell In[3]"."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    cell = shell and shell.compile.format_code_name(file)
    return " ".join(cell) if cell else file
