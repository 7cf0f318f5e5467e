"""Folding the paths of repeated layers, which differ only in their numbers."""

import glob
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

_NUMBER = re.compile(r"([0-9]+)")


def template(path: str) -> str:
    """The path with its numbers blanked, so that repeated layers are equal."""
    return _NUMBER.sub("0", path)


@lru_cache(maxsize=2)  # Every edit in the explorer folds the same paths again.
def templates(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(template, paths))


def fold(paths: tuple[str, ...], keys: Iterable[Hashable]) -> list[list[int]]:
    """The indices of paths that share a template and a key, in order of first appearance."""
    groups = defaultdict(list)
    for index, group in enumerate(zip(templates(paths), keys, strict=True)):
        groups[group].append(index)
    return list(groups.values())


@lru_cache(maxsize=128)  # And it labels the same rows.
def label(paths: tuple[str, ...], *, exact: bool = False) -> str:
    """A glob that matches all `paths`, which share a template.

    Numbers that vary become `*`, or with `exact` a class such as `[13]` where they are digits.
    """
    parts = []
    for values in map(set, zip(*map(_NUMBER.split, paths), strict=True)):
        if len(values) == 1:
            parts.append(escape(values.pop()))
        elif exact and all(len(value) == 1 for value in values):
            parts.append(f"[{''.join(sorted(values))}]")
        else:
            parts.append("*")
    return "".join(parts)


def common_label(names: Iterable[str]) -> str:
    """The name if all are the same, or else their glob. They share a template."""
    different = tuple(sorted(set(names)))
    return different[0] if len(different) == 1 else label(different)


def labels(paths: Sequence[str]) -> list[str]:
    """One glob for each template among `paths`."""
    groups = defaultdict(list)
    for path in paths:
        groups[template(path)].append(path)
    return [label(tuple(group)) for group in groups.values()]


def natural_order(path: str) -> list[str | tuple[int, str]]:
    """A sort key that puts layer 2 before layer 10."""
    parts = _NUMBER.split(path)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)]


def escape(path: str) -> str:
    """A glob that matches `path` literally. Rules lose their outer spaces, so those are kept."""
    return re.sub(r"\A[\s'\"]|\s\Z", r"[\g<0>]", glob.escape(path))
