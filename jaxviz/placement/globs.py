"""Matching paths against shell-style globs."""

import fnmatch
import re
from collections import defaultdict
from functools import lru_cache


@lru_cache(maxsize=4)  # Editing a mesh or a spec changes neither argument.
def first_matches(patterns: tuple[str, ...], paths: tuple[str, ...]) -> tuple[int | None, ...]:
    """For each path, the first pattern that matches it whole or from just after a `/`."""
    # Indexing by each pattern's literal ending keeps this near linear in paths plus patterns.
    by_ending = defaultdict(list)
    for index, pattern in enumerate(patterns):
        by_ending[re.split(r"[*?\]]", pattern)[-1]].append(index)
    lengths = {len(ending) for ending in by_ending}

    def first(path: str) -> int | None:
        candidates = [i for n in lengths for i in by_ending.get(path[-n:] if n else "", ())]
        for index in sorted(candidates):
            if fnmatch.fnmatchcase(f"/{path}", f"*/{patterns[index]}"):
                return index
        return None

    return tuple(map(first, paths))


def matching(pattern: str, paths: tuple[str, ...]) -> list[int]:
    """The indices of the paths that one pattern matches."""
    matches = re.compile(fnmatch.translate(f"*/{pattern}")).match
    return [index for index, path in enumerate(paths) if matches(f"/{path}")]
