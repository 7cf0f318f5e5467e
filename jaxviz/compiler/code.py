"""The text of a step's source files, looked up by the "file:line" that records carry."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple


class Function(NamedTuple):
    """A `def`, by its name, its own line and its last one."""

    name: str
    line: int
    last: int


def split(source: str) -> tuple[str, int]:
    """The file and the number of a "file:line"."""
    parts = re.fullmatch(r"(.*):([0-9]{1,9})", source, re.DOTALL)
    return (parts[1], int(parts[2])) if parts else (source, 0)


def file_name(file: str) -> str:
    return re.split(r"[/\\]", file)[-1]


class Code:
    """Nothing is read from disk: a run has the text as it was compiled."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources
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
        every = _functions_in(self._sources.get(file, ""))
        return [function for function in every if function.line <= number <= function.last]

    def function_name(self, source: str) -> str:
        """Of the innermost function around a line, such as "Block.__call__"."""
        around = self.functions(source)
        return around[-1].name if around else ""

    def short(self, source: str) -> str:
        """With only as many folders as tell the file from the run's others."""
        file, number = split(source)
        parts = re.split(r"[/\\]", file)
        others = [re.split(r"[/\\]", other) for other in self._sources if other != file]
        depth = 1
        while depth < len(parts) and any(x[-depth:] == parts[-depth:] for x in others):
            depth += 1
        name = "/".join(parts[-depth:])
        return f"{name}:{number}" if number else name


@lru_cache(maxsize=64)
def _functions_in(text: str) -> tuple[Function, ...]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the file.
            return tuple(_functions_under(ast.parse(text), ""))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ()  # A dump can name a file that has changed since, or is for a newer Python.


def _functions_under(node: ast.AST, prefix: str) -> Iterator[Function]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield Function(prefix + child.name, child.lineno, child.end_lineno or child.lineno)
            yield from _functions_under(child, "")
        elif isinstance(child, ast.ClassDef):
            yield from _functions_under(child, f"{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _functions_under(child, prefix)
