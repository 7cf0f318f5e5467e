"""Which layers are stacked together, so that one scan runs them."""

from typing import NamedTuple

from jaxviz.models.config import Config, Kind

_LONGEST_PATTERN = 8


class Run(NamedTuple):
    """A pattern of layers that repeats. Each place in the pattern has a stack of weights."""

    stacks: dict[str, Kind]
    repeats: int


def runs(config: Config) -> list[Run]:
    """Layers that are all alike make the stack "layers". Others are named by their first layer."""
    kinds = config.kinds
    if len(set(kinds)) == 1:
        return [Run({"layers": kinds[0]}, len(kinds))]
    found, first = [], 0
    while first < len(kinds):
        period, repeats = _longest_repetition(kinds[first:])
        found.append(Run({f"layers_{n}": kinds[n] for n in range(first, first + period)}, repeats))
        first += period * repeats
    return found


def _longest_repetition(kinds: list[Kind]) -> tuple[int, int]:
    """The length of the pattern that covers most from the start, and how often it stands there."""
    best = (1, 1)
    for period in range(1, _LONGEST_PATTERN + 1):
        repeats = 1
        while kinds[repeats * period : (repeats + 1) * period] == kinds[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best[0] * best[1]:
            best = (period, repeats)
    return best
