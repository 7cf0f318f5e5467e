"""Which lines account for a difference between two runs, though the source has been edited."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from jaxviz.compiler.code import Code, file_name
from jaxviz.placement import folding

_MOST_PAIRED = 200  # Finding the closest text takes quadratic time.


class Item(NamedTuple):
    """Some bytes or FLOPs. `what` words them, and is all that identifies those without a line."""

    amount: int
    what: str
    stack: tuple[str, ...] = ()
    scope: str = ""


class Key(NamedTuple):
    """A line by its function and its text, which stay when it moves or its folder does."""

    function: str
    text: str


class Growth(NamedTuple):
    """What one line has gained.

    Attributes:
        item: The item whose like gained most.
        is_all: Whether those account for the whole gain.
        is_shared: Whether other callers or scopes than the item's reach the line.
    """

    before: int
    after: int
    item: Item
    is_all: bool
    is_shared: bool

    @property
    def amount(self) -> int:
        return self.after - self.before


class _Pair(NamedTuple):
    """The items of one place, in the earlier run and in the later."""

    old: Sequence[Item]
    new: Sequence[Item]

    @property
    def gain(self) -> int:
        return _total(self.new) - _total(self.old)


_Groups = Mapping[Key, Sequence[Item]]


def by_line(
    old: Iterable[Item], old_code: Code, new: Iterable[Item], new_code: Code
) -> list[Growth]:
    """The lines that have more in `new`, with the greatest growth first."""
    # A dump that was read without its sources has no text. Then line numbers must do.
    if not (old_code.sources and new_code.sources):
        old_code = new_code = Code({})

    def split(pair: _Pair, key: Callable[[Code, Item], Key]) -> list[_Pair]:
        before = _grouped(pair.old, partial(key, old_code))
        after = _grouped(pair.new, partial(key, new_code))
        earlier = dict(_edited(before, after))
        pairs = [_Pair(before.get(earlier.get(x, x), ()), items) for x, items in after.items()]
        return sorted(pairs, key=lambda pair: -pair.gain)

    found = []
    for line in split(_Pair(list(old), list(new)), _line):
        if line.gain > 0:
            routes = split(line, _route)
            item, gain = _most_gained(routes[0])
            totals = (_total(line.old), _total(line.new))
            found.append(Growth(*totals, item, gain >= line.gain, len(routes) > 1))
    return found


def _key(code: Code, source: str) -> Key:
    text = "".join(code.text(source).split())
    return Key(code.function_name(source), text or file_name(source))


def _line(code: Code, item: Item) -> Key:
    return _key(code, item.stack[-1]) if item.stack else Key(folding.template(item.what), "")


def _route(code: Code, item: Item) -> Key:
    """The scope and the caller through which an item's line is reached."""
    caller = _key(code, item.stack[-2]) if len(item.stack) > 1 else Key("", "")
    return Key(f"{folding.template(item.scope)} {caller.function}", caller.text)


def _grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> _Groups:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _edited(before: _Groups, after: _Groups) -> Iterator[tuple[Key, Key]]:
    """Pairs of a line that is new and one that is gone, which are likely the same line."""
    gone, new = _unmatched(before, after), _unmatched(after, before)
    pairs = []
    for key, amount in new.items():
        matcher = difflib.SequenceMatcher(b=key.text, autojunk=False)
        for earlier, earlier_amount in gone.items():
            matcher.set_seq1(earlier.text)
            likeness, is_equal = matcher.quick_ratio(), amount == earlier_amount
            is_beside = key.function == earlier.function
            if likeness > 0.9 or (is_beside and (is_equal or likeness > 0.6)):
                pairs.append((is_equal, is_beside, likeness, key, earlier))
    for *_, key, earlier in sorted(pairs, reverse=True):
        if key in new and earlier in gone:
            del new[key], gone[earlier]
            yield key, earlier


def _unmatched(groups: _Groups, others: _Groups) -> dict[Key, int]:
    amounts = Counter(
        {key: _total(x) for key, x in groups.items() if key.text and key not in others}
    )
    return dict(amounts.most_common(_MOST_PAIRED))


def _most_gained(pair: _Pair) -> tuple[Item, int]:
    gains: Counter[str] = Counter()
    for item in pair.new:
        gains[item.what] += item.amount
    for item in pair.old:
        gains[item.what] -= item.amount
    item = max(pair.new, key=lambda item: (gains[item.what], item.amount))
    scope = folding.common_label(other.scope for other in pair.new)
    return item._replace(scope=scope), gains[item.what]


def _total(items: Iterable[Item]) -> int:
    return sum(item.amount for item in items)
