"""The text of a step's source files, looked up by the "file:line" that records carry."""

import io
import linecache
import re
import tokenize
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

_Frame = TypeVar("_Frame")
_LAYOUT = {tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


class Function(NamedTuple):
    """A `def`, by its name, its own line and its last one."""

    name: str
    line: int
    last: int


Functions = Mapping[str, tuple[Function, ...]]  # By file.


class _Block(NamedTuple):
    keyword: str
    name: str
    line: int
    column: int


def split(source: str) -> tuple[str, int]:
    """The file and the number of a "file:line"."""
    parts = re.fullmatch(r"(.*):([0-9]{1,9})", source, re.DOTALL)
    return (parts[1], int(parts[2])) if parts else (source, 0)


def file_name(file: str) -> str:
    return re.split(r"[/\\]", file)[-1]


def path_parts(file: str) -> list[str]:
    """The folders and the name, without a root or a drive. The path may be another system's."""
    parts = re.split(r"[/\\]", re.sub(r"^[A-Za-z]:", "", file))
    return [part for part in parts if part not in ("", ".", "..")]


def distinct_end(file: str, files: Iterable[str]) -> str:
    """The file's name, with only as many folders as tell it from the other `files`."""
    parts, others = path_parts(file), [path_parts(other) for other in files if other != file]
    depth = 1
    while depth < len(parts) and any(x[-depth:] == parts[-depth:] for x in others):
        depth += 1
    return "/".join(parts[-depth:])


def shared_callers(stacks: Iterable[tuple[_Frame, ...]]) -> tuple[_Frame, ...]:
    """The outer frames through which every operation is reached."""
    distinct = set(stacks)
    # A stack that is only the start of another says nothing of where the callers end.
    outer = {stack[:depth] for stack in distinct for depth in range(len(stack))}
    callers = [stack[:-1] for stack in distinct - outer]
    shared = []
    for frames in zip(*callers, strict=False):
        if len(set(frames)) > 1:
            break
        shared.append(frames[0])
    return tuple(shared)


def read_own(files: Collection[str]) -> dict[str, str]:
    """The text of files and notebook cells that this process has run."""
    texts = {}
    for file in files:
        # linecache keeps a file's old text after a reload, so it serves only for what is not one.
        if (file.endswith(".py") or file in linecache.cache) and Path(file).is_file():
            texts[file] = _read(Path(file))
        elif file in linecache.cache:
            texts[file] = "".join(linecache.getlines(file))
    return texts


def read_under(folder: Path | None, files: Collection[str]) -> dict[str, str]:
    """The text of files that someone else names, from under `folder` and from nowhere else.

    Their checkout may lie elsewhere, so the longest end of a path that `folder` has is taken.
    """
    if folder is None:
        return {}
    root = folder.resolve()
    claims = defaultdict(list)
    for file in files:
        parts = path_parts(file)
        for length in range(len(parts), 0, -1):
            with suppress(OSError, ValueError, RuntimeError):  # A bad name, or a loop of links.
                path = root.joinpath(*parts[-length:]).resolve()
                if path.is_relative_to(root) and path.suffix == ".py" and path.is_file():
                    claims[path].append((length, file))
                    break
    texts = {}
    for path, claimants in claims.items():
        # One local file is not two of theirs. Where neither matches better, it stands for none.
        (length, file), *rivals = sorted(claimants, reverse=True)
        if not rivals or rivals[0][0] < length:
            texts[file] = _read(path)
    return texts


def _read(path: Path) -> str:
    with suppress(OSError, SyntaxError, UnicodeError), tokenize.open(path) as file:
        return file.read()
    return ""


class Code:
    """Looks up lines in a run's source text, as it was compiled. Nothing is read from disk.

    `functions` is for excerpts, whose `def`s are no longer in their text.
    """

    def __init__(self, sources: Mapping[str, str], functions: Functions | None = None) -> None:
        self.sources, self._functions = sources, functions or {}
        self._lines = cache(lambda file: sources.get(file, "").split("\n"))
        self.functions = cache(self._find_functions)

    def text(self, source: str) -> str:
        """The line with its indentation. Empty if the run has no text for it."""
        file, number = split(source)
        lines = self._lines(file)
        return lines[number - 1].expandtabs(4).rstrip() if 0 < number <= len(lines) else ""

    def _find_functions(self, source: str) -> list[Function]:
        """Those around a line, outermost first."""
        file, number = split(source)
        every = self._functions.get(file) or _functions_in(self.sources.get(file, ""))
        return [function for function in every if function.line <= number <= function.last]

    def function_name(self, source: str) -> str:
        """Of the innermost function around a line, such as "Block.__call__"."""
        around = self.functions(source)
        return around[-1].name if around else ""

    def short(self, source: str) -> str:
        """With only as many folders as tell the file from the run's others."""
        file, number = split(source)
        name = distinct_end(file, self.sources)
        return f"{name}:{number}" if number else name

    def excerpts(self, lines: Iterable[str]) -> tuple[dict[str, str], Functions]:
        """Each file's text with all but these lines blank, and the functions around them."""
        numbers = defaultdict(set)
        for file, number in map(split, lines):
            if file in self.sources and 0 < number <= len(self._lines(file)):
                numbers[file].add(number)
        texts, functions = {}, {}
        for file, kept in sorted(numbers.items()):
            numbered = enumerate(self._lines(file)[: max(kept)], 1)
            texts[file] = "\n".join(line if n in kept else "" for n, line in numbered)
            around = {x for number in kept for x in self.functions(f"{file}:{number}")}
            functions[file] = tuple(sorted(around, key=lambda function: function.line))
        return texts, functions


@lru_cache(maxsize=64)
def _functions_in(text: str) -> tuple[Function, ...]:
    """From tokens. `ast.parse` repeats a file's warnings, and muting them mutes every thread's."""
    text = text.replace("\\{", " {")  # The one escape that the tokenizer warns of, in an f-string.
    found: list[Function] = []
    blocks: list[_Block] = []
    statement: list[tokenize.TokenInfo] = []
    last = 0

    def close_blocks(column: int) -> None:
        while blocks and blocks[-1].column >= column:
            if (block := blocks.pop()).keyword == "def":
                found.append(Function(block.name, block.line, last))

    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.NEWLINE and statement:
                line, column = statement[0].start
                close_blocks(column)
                words = [x.string for x in statement[:3] if x.string != "async"]
                keyword, name, *_ = *words, "", ""
                if keyword == "def" and blocks and blocks[-1].keyword == "class":
                    name = f"{blocks[-1].name}.{name}"
                if keyword in ("def", "class"):
                    blocks.append(_Block(keyword, name, line, column))
                statement, last = [], token.start[0]
            elif token.type not in _LAYOUT:
                statement.append(token)
    except (tokenize.TokenError, SyntaxError, ValueError):
        return ()  # A dump can name a file that has changed since.
    close_blocks(0)
    return tuple(sorted(found, key=lambda function: function.line))
