"""What a run keeps of the user's files, so that it can be committed or sent to someone.

A new run names its files without their absolute folders. It holds their whole text, to show a
line in its context, but saves and exports only the lines that the step runs through.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from jaxviz.checks.report import Finding
from jaxviz.steps.source_text import Code, distinct_end, path_parts, shared_callers, split

if TYPE_CHECKING:
    from jaxviz.steps.run import DryRun

Stack = tuple[str, ...]
_PACKAGE = Path(__file__).parents[1]
_FOLDERS = r"""(?<![^\s'"(=])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'":]+)+[/\\]"""
# In a finding, only a line number tells a file from a leaf whose path starts with a slash.
_FOLDERS_OF_A_LINE = re.compile(_FOLDERS + r"(?=[^\s/\\]+:\d)")


def for_export(run: "DryRun") -> "DryRun":
    """The run as a file, a page or a pickle may hold it."""
    if run.functions is None:
        run = _without_launcher(run)
    run = with_relative_names(run)
    lines = {line for stack in stacks(run) for line in stack}
    sources, functions = Code(run.sources, run.functions).excerpts(lines)
    return replace(run, sources=sources, functions=functions)


def stacks(run: "DryRun") -> Iterator[Stack]:
    """Those of all its records."""
    yield from run.values.stacks
    yield from (record.stack for record in run.peak)
    yield from (record.stack for record in run.work)
    yield from (x.stack or (x.source,) for x in run.collectives if x.source)
    yield from ((moment.source,) for moment in run.timeline if moment.source)


def with_relative_names(run: "DryRun", others: Iterable[str] = ()) -> "DryRun":
    """`others` are files that no record names, but that a message may."""
    files = {split(line)[0] for stack in stacks(run) for line in stack} | set(run.sources)
    names = _relative_names(set(others)) | _relative_names(files)
    changed = sorted((file for file in names if names[file] != file), key=len, reverse=True)

    def renamed(line: str) -> str:
        file = split(line)[0]
        return names[file] + line.removeprefix(file)

    def reworded(text: str) -> str:
        for file in changed:
            text = text.replace(f"{file}:", f"{names[file]}:")
        return _FOLDERS_OF_A_LINE.sub("", text)

    def refound(findings: Iterable[Finding]) -> tuple[Finding, ...]:
        return tuple(replace(x, message=reworded(x.message), fix=reworded(x.fix)) for x in findings)

    return replace(
        _restacked(run, lambda stack: tuple(map(renamed, stack))),
        findings=refound(run.findings),
        ignored=refound(run.ignored),
        unread=tuple(map(reworded, run.unread)),
        note=re.sub(_FOLDERS, "", reworded(run.note)),  # It can quote an error of XLA's.
        sources={names[file]: text for file, text in run.sources.items()},
        functions=run.functions and {names.get(x, x): found for x, found in run.functions.items()},
    )


def _relative_names(files: set[str]) -> dict[str, str]:
    """A package's file is named from the package on, and any other by as little as is distinct."""
    names = {file: file for file in files if not _is_outside(file)}
    for file in sorted(files - set(names)):
        parts = path_parts(file)
        installed = [n for n, x in enumerate(parts) if x in ("site-packages", "dist-packages")]
        if installed:
            name = "/".join(parts[installed[-1] + 1 :])
        elif Path(file).is_relative_to(_PACKAGE):
            name = Path(file).relative_to(_PACKAGE.parent).as_posix()
        else:
            name = distinct_end(file, files)
        while name in names.values():  # As for "m.py" beside "/m.py".
            name = f"_/{name}"
        names[file] = name
    return names


def _is_outside(file: str) -> bool:
    path = PureWindowsPath(file)  # It knows both kinds of slash, and drives.
    return bool(path.anchor) or ".." in path.parts


def _without_launcher(run: "DryRun") -> "DryRun":
    """In a version 1 file, a stack can start with the lines that only called the step."""
    launcher = shared_callers(run.values.stacks or [x.stack for x in (*run.work, *run.peak)])
    return _restacked(run, lambda stack: tuple(line for line in stack if line not in launcher))


def _restacked(run: "DryRun", change: Callable[[Stack], Stack]) -> "DryRun":
    def line(source: str) -> str:
        return "".join(change((source,))) if source else ""

    collectives = []
    for old in run.collectives:
        source = line(old.source)
        code = old.code if source else ""
        collectives.append(replace(old, source=source, code=code, stack=change(old.stack)))
    return replace(
        run,
        values=replace(run.values, stacks=tuple(map(change, run.values.stacks))),
        peak=tuple(replace(x, stack=change(x.stack)) if x.stack else x for x in run.peak),
        work=tuple(replace(x, stack=change(x.stack)) for x in run.work),
        timeline=tuple(replace(x, source=line(x.source)) for x in run.timeline),
        collectives=tuple(collectives),
    )
