"""What holds the memory at a step's peak, by scope and by line, with repeated layers folded."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jaxviz.compiler.code import Code
from jaxviz.compiler.records import Buffer
from jaxviz.placement import folding

if TYPE_CHECKING:
    from jaxviz.compiler.result import DryRun

_LARGEST_SHARE = 0.4  # Of what the step makes. A larger scope is cut into those inside it.
_ARGUMENTS = {
    "parameter": "parameters",
    "optimizer state": "optimizer state",
    "input": "inputs",
    "other": "other arguments",
}
_Path = tuple[str, ...]
_Located = Sequence[tuple[_Path, Buffer]]


@dataclass(frozen=True)
class Holder:
    """Buffers that belong together. `parts` divides a scope's by line, largest first."""

    name: str
    buffers: tuple[Buffer, ...]
    parts: tuple["Holder", ...] = ()

    @property
    def bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.buffers)

    @property
    def by_kind(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for buffer in self.buffers:
            totals[buffer.kind] += buffer.bytes
        return totals


def holders(run: "DryRun") -> list[Holder]:
    """Every buffer of the peak in exactly one holder, largest first."""
    code = run.code
    roles = dict(zip(run.placement.paths, run.placement.roles, strict=True))
    named, located = defaultdict(list), []
    for buffer in run.peak:
        if buffer.kind == "argument":
            named[_ARGUMENTS[roles.get(buffer.name, "other")]].append(buffer)
        elif buffer.kind == "gap":
            named["no array"].append(buffer)
        elif buffer.source or buffer.scope:
            located.append((_path(buffer, code), buffer))
        else:
            named["no line recorded"].append(buffer)
    found = [Holder(name, tuple(group), _by_name(group)) for name, group in named.items()]
    most = _LARGEST_SHARE * sum(buffer.bytes for _, buffer in located)
    found += _cut(located, 0, most, code)
    return list(_largest_first(found))


def _path(buffer: Buffer, code: Code) -> _Path:
    """The parts of its scope. Where the user named none, the functions that it lies in."""
    if buffer.scope:
        return tuple(buffer.scope.split("/"))
    names = (code.function_name(source).removesuffix(".__call__") for source in buffer.stack)
    return tuple(dict.fromkeys(f"{name}()" for name in names if name))


def _cut(located: _Located, depth: int, most: float, code: Code) -> Iterator[Holder]:
    """The scopes at `depth` among buffers whose paths agree up to there."""
    groups = defaultdict(list)
    for path, buffer in located:
        groups[folding.templates(path[depth : depth + 1])].append((path, buffer))
    for name, group in groups.items():
        total = sum(buffer.bytes for _, buffer in group)
        deeper = sum(buffer.bytes for path, buffer in group if len(path) > depth + 1)
        if total > most and deeper > total / 2:
            yield from _cut(group, depth + 1, most, code)
        elif name or depth == 0:
            yield _scope(group, code)
        else:
            scope = _scope(group, code)
            yield replace(scope, name=f"{scope.name}, its own lines")


def _scope(located: _Located, code: Code) -> Holder:
    """Named by what its paths share. Each of its lines is named with the rest of its scope."""
    shared = []
    for parts in map(set, zip(*(path for path, _ in located), strict=False)):
        if len(set(folding.templates(tuple(parts)))) > 1:
            break
        shared.append(folding.common_label(parts))
    lines: defaultdict[Hashable, list[tuple[str, Buffer]]] = defaultdict(list)
    for path, buffer in located:
        rest = "/".join(path[len(shared) :]) if buffer.scope else ""
        lines[buffer.source, folding.templates((rest,))].append((rest, buffer))
    found = []
    for group in lines.values():
        scopes, buffers = zip(*group, strict=True)
        source = buffers[0].source
        words = (folding.common_label(scopes), code.short(source), code.text(source).strip())
        found.append(Holder("  ".join(filter(None, words)), buffers))
    separator = "/" if located[0][1].scope else " › "
    name = separator.join(shared) or "outside any function"
    return Holder(name, tuple(buffer for _, buffer in located), _largest_first(found))


def _by_name(buffers: Sequence[Buffer]) -> tuple[Holder, ...]:
    found = []
    for members in folding.fold(tuple(x.name for x in buffers), [None] * len(buffers)):
        group = tuple(buffers[member] for member in members)
        found.append(Holder(folding.common_label(buffer.name for buffer in group), group))
    return _largest_first(found)


def _largest_first(found: Iterable[Holder]) -> tuple[Holder, ...]:
    return tuple(sorted(found, key=lambda holder: -holder.bytes))
