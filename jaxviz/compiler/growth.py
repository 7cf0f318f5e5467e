"""Which lines account for a difference between two runs, though the source has been edited."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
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


# A line's items, by the caller and the scope through which they reach it.
_Routes = dict[tuple[Key, ...], list[Item]]


class Growth(NamedTuple):
    """`item` is the one that best stands for the growth. `is_shared` if others reach its line."""

    before: int
    after: int
    item: Item
    is_shared: bool

    @property
    def amount(self) -> int:
        return self.after - self.before


def by_line(
    old: Iterable[Item],
    old_sources: Mapping[str, str],
    new: Iterable[Item],
    new_sources: Mapping[str, str],
) -> list[Growth]:
    """The lines that have more in `new`, with the greatest growth first."""
    # A dump that was read away from its checkout has no text. Then line numbers must do.
    has_text = bool(old_sources and new_sources)
    before = _tallies(old, Code(old_sources if has_text else {}))
    after = _tallies(new, Code(new_sources if has_text else {}))
    for key, earlier in list(_edited(before, after)):
        before[key] = before.pop(earlier)
    found = [_growth(before.get(key, {}), routes) for key, routes in after.items()]
    return sorted((x for x in found if x.amount > 0), key=lambda growth: -growth.amount)


def _tallies(items: Iterable[Item], code: Code) -> dict[Key, _Routes]:
    def key(source: str) -> Key:
        text = "".join(code.text(source).split())
        return Key(code.function_name(source), text or file_name(source))

    lines: defaultdict[Key, _Routes] = defaultdict(dict)
    for item in items:
        scope, what = folding.templates((item.scope, item.what))
        *callers, line = [*map(key, item.stack)] or [Key("no line", what)]
        lines[line].setdefault((Key(scope, ""), *callers[-1:]), []).append(item)
    return dict(lines)


def _edited(
    before: Mapping[Key, _Routes], after: Mapping[Key, _Routes]
) -> Iterator[tuple[Key, Key]]:
    """Pairs of a line that is new and one that is gone, which are likely the same line."""
    gone, new = _unmatched(before, after), _unmatched(after, before)
    pairs = []
    for key, amount in new.items():
        matcher = difflib.SequenceMatcher(b=key.text, autojunk=False)
        for earlier, earlier_amount in gone.items():
            matcher.set_seq1(earlier.text)
            likeness = matcher.quick_ratio()
            is_beside = key.function == earlier.function
            if (is_beside and amount == earlier_amount) or likeness > (0.6 if is_beside else 0.9):
                pairs.append((amount == earlier_amount, likeness, key, earlier))
    for *_, key, earlier in sorted(pairs, reverse=True):
        if key in new and earlier in gone:
            del new[key], gone[earlier]
            yield key, earlier


def _unmatched(lines: Mapping[Key, _Routes], others: Mapping[Key, _Routes]) -> dict[Key, int]:
    amounts = Counter({key: _total(*x.values()) for key, x in lines.items() if key not in others})
    return dict(amounts.most_common(_MOST_PAIRED))


def _growth(before: _Routes, after: _Routes) -> Growth:
    route = max(after, key=lambda route: _total(after[route]) - _total(before.get(route, [])))
    gains: Counter[str] = Counter()
    for item in after[route]:
        gains[item.what] += item.amount
    for item in before.get(route, []):
        gains[item.what] -= item.amount
    item = max(after[route], key=lambda item: (gains[item.what], item.amount))
    item = item._replace(scope=folding.common_label(other.scope for other in after[route]))
    return Growth(_total(*before.values()), _total(*after.values()), item, len(after) > 1)


def _total(*groups: Iterable[Item]) -> int:
    return sum(item.amount for group in groups for item in group)
