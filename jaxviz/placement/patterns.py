"""Leaves' paths: matching them against globs, and folding those of repeated layers."""

import fnmatch
import glob
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

_WILDCARD = re.compile(r"\*|\?|\[!?+\]?+[^\]]*\]")
_NUMBER = re.compile(r"([0-9]+)")
_CROWDED = 32  # Up to this many patterns, trying each is faster than searching inside the path.


@lru_cache(maxsize=4)  # Editing a mesh or a spec changes neither argument.
def first_matches(patterns: tuple[str, ...], paths: tuple[str, ...]) -> tuple[int | None, ...]:
    """For each path, the first pattern that matches it whole or from just after a `/`.

    A path is tried only against the patterns whose key it holds, which keeps the work near linear
    in paths plus patterns. A pattern's key is its literal ending or, where many patterns end
    alike, its rarest literal part.
    """
    literals = [_WILDCARD.split(f"/{pattern}") for pattern in patterns]
    uses = Counter(part for parts in literals for part in set(parts))
    by_ending, by_part = defaultdict(list), defaultdict(list)
    for index, parts in enumerate(literals):
        rarest = min(filter(None, parts), key=uses.__getitem__)
        if uses[parts[-1]] > _CROWDED and rarest != parts[-1]:
            by_part[rarest].append(index)
        else:
            by_ending[parts[-1]].append(index)
    ending_lengths, part_lengths = set(map(len, by_ending)), set(map(len, by_part))

    def first(path: str) -> int | None:
        candidates: list[int] = []
        for length in ending_lengths:
            candidates += by_ending.get(path[len(path) - length :], ())
        for length in part_lengths:
            for start in range(len(path) - length + 1):
                candidates += by_part.get(path[start : start + length], ())
        for index in sorted(candidates):
            if fnmatch.fnmatchcase(path, f"*/{patterns[index]}"):
                return index
        return None

    return tuple(first(f"/{path}") for path in paths)


def winning_patterns(patterns: tuple[str, ...], paths: tuple[str, ...]) -> dict[int, str]:
    """The pattern that selects each path, by index. One that spells a whole path has it alone."""
    spelt = {escape(path): index for index, path in enumerate(paths)}
    loose = tuple(pattern for pattern in patterns if pattern not in spelt)
    winners = enumerate(first_matches(loose, paths))
    selected = {index: loose[winner] for index, winner in winners if winner is not None}
    for pattern in set(loose) - set(selected.values()):
        if not matching(pattern, paths):
            raise ValueError(f"{pattern!r} matches no leaf. Paths look like {list(paths[:3])}.")
    return selected | {spelt[pattern]: pattern for pattern in patterns if pattern in spelt}


def matching(pattern: str, paths: tuple[str, ...]) -> list[int]:
    """The indices of the paths that one pattern matches."""
    matches = re.compile(fnmatch.translate(f"*/{pattern}")).match
    return [index for index, path in enumerate(paths) if matches(f"/{path}")]


def matching_subtrees(typed: str, paths: tuple[str, ...]) -> set[int]:
    """The indices of the paths that a typed glob matches, with all that lie under a match."""
    pattern = typed.strip().strip("/")
    if not pattern:
        return set()
    indices: set[int] = set()
    for start in ("", "*."):  # Checkpoints join names with dots.
        for end in ("", "/*", ".*"):
            indices.update(matching(start + pattern + end, paths))
    return indices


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


@lru_cache(maxsize=128)  # Every edit in the explorer names the same rows again.
def folded_glob(paths: tuple[str, ...], *, exact: bool = False) -> str:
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
    return different[0] if len(different) == 1 else folded_glob(different)


def folded_globs(paths: Sequence[str]) -> list[str]:
    """One glob for each template among `paths`."""
    groups = defaultdict(list)
    for path in paths:
        groups[template(path)].append(path)
    return [folded_glob(tuple(group)) for group in groups.values()]


def natural_order(path: str) -> list[str | tuple[int, str]]:
    """A sort key that puts layer 2 before layer 10."""
    parts = _NUMBER.split(path)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)]


def escape(path: str) -> str:
    """A glob that matches `path` literally. Rules lose their outer spaces, so those are kept."""
    return re.sub(r"\A[\s'\"]|\s\Z", r"[\g<0>]", glob.escape(path))
