"""The line of the user's program that an instruction came from."""

import codecs
import linecache
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from jaxviz.compiler.hlo.module import Computation, Instruction, Module, integers

_COMPILER, _PACKAGE = Path(__file__).parents[1:3]
_STEPS = 8
_SCAN_SLICE = re.compile(r'op_name="[^"]*/while/body/[^"]*\b(squeeze|dynamic_slice)"')


def source_of(
    module: Module, computation: Computation, instruction: Instruction
) -> tuple[str, str]:
    """The file:line and its code. An instruction that has none takes a neighbour's."""
    for neighbour in _neighbours(computation, instruction):
        if frames := list(_frames(module, neighbour.number("stack_frame_id") or 0)):
            file, line = next((f for f in frames if not _is_library(Path(f[0]))), frames[0])
            return f"{_readable(file)}:{line}", linecache.getline(file, line).strip()
    return "", ""


def _neighbours(computation: Computation, start: Instruction) -> Iterator[Instruction]:
    """`start`, then what it was made from, then what is made from it."""
    # A weight that a scan slices has the scan's line. The line that uses it says more.
    if not _SCAN_SLICE.search(start.rest):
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
        if not _SCAN_SLICE.search(later.rest):
            yield later
    yield start


def _frames(module: Module, frame: int) -> Iterator[tuple[str, int]]:
    """From the innermost call outwards, as far as the function that was compiled."""
    stack = module.tables["StackFrames"]
    # The first frame has no parent. If XLA prints 1 for it, every parent's id is too high by 1.
    shift = integers(stack[1])[1] if stack else 0
    while frame in stack:
        location, parent = integers(stack[frame])
        file_id, _, line, *_ = integers(module.tables["FileLocations"][location])
        escaped = module.tables["FileNames"][file_id][1:-1]
        file = codecs.decode(escaped, "unicode_escape").encode("latin-1").decode()
        if Path(file).is_relative_to(_COMPILER):  # From here outwards, it is the dry run's call.
            return
        yield file, line
        frame = min(parent - shift, frame - 1)


def _is_library(file: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed and not file.is_relative_to(_PACKAGE)


def _readable(file: str) -> str:
    """The file's name, or for a notebook cell a label such as "Cell In[3]"."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    cell = shell and shell.compile.format_code_name(file)
    return " ".join(cell) if cell else file
