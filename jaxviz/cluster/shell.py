"""The commands of a shell script and the variables that they get, found by reading it."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain, takewhile
from typing import NamedTuple

from jaxviz.cluster import words
from jaxviz.cluster.expansion import Budget, Expander

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPENS = {"if", "while", "until", "for", "case", "{"}
_SWITCHES = {"else", "elif"}
_CLOSES = {"fi", "done", "esac", "}"}
_KEYWORDS = _OPENS | _SWITCHES | _CLOSES | {"then", "do", "!", "time", "exec", "eval", "env"}
_DECLARES = {"export", "declare", "typeset", "local", "readonly"}


class Command(NamedTuple):
    """`assigned` holds the variables that are set for this command alone."""

    words: list[str]
    assigned: dict[str, str]
    background: bool


class Shell:
    """Follows a script's variables. One that a branch or a loop changes is unknown after it."""

    def __init__(self, environment: Mapping[str, str], defaults: bool, budget: Budget) -> None:
        self.values = dict(environment)
        self.expander = Expander(self.values, defaults, budget)
        self._exported = set(environment)
        self._exports_all = False
        # For each open block, the earlier values of the variables that it has changed.
        self._blocks: list[dict[str, str | None]] = []

    def commands(self, text: str) -> Iterator[Command]:
        """Each command that is not the shell's own, with its variables filled in."""
        conditional = False
        for raw, end in words.split(text):
            start = self._follow_keywords(raw)
            if conditional:
                self._blocks.append({})
            command = self._command(raw[start:], background=end == "&")
            if command:
                yield command
            if conditional:
                self._close_block()
            if end == ";;":
                self._follow_keywords(["else"])
            conditional = end == "||" or (end == "&&" and _is_test(raw[start:]))

    def environment(self, command: Command) -> dict[str, str]:
        """What the latest of `commands` inherits."""
        self.expander.budget.spend(len(self._exported))
        inherited = {name: self.values[name] for name in self._exported if name in self.values}
        return inherited | command.assigned

    def _follow_keywords(self, raw: list[str]) -> int:
        """Open and close blocks, and return where the command itself starts."""
        for index, word in enumerate(raw):
            if word not in _KEYWORDS:
                return index
            if word in _CLOSES or word in _SWITCHES:
                self._close_block()
            if word in _OPENS or word in _SWITCHES:
                self._blocks.append({})
            if word in ("for", "case"):
                if word == "for":
                    self._forget(raw[index + 1 : index + 2])
                break
        return len(raw)

    def _command(self, raw: list[str], background: bool) -> Command | None:
        assignments = list(takewhile(bool, map(ASSIGNMENT.fullmatch, raw)))
        raw = raw[len(assignments) :]
        if not raw:
            for match in filter(None, assignments):
                self._set(match[1], self._assigned_value(match))
            return None
        if raw[0] in _DECLARES:
            self._declare(raw[0], raw[1:])
            return None
        found = list(chain.from_iterable(map(self.expander.fields, raw)))
        if not found or self._builtin(found, raw):
            return None
        assigned = {match[1]: self._assigned_value(match) for match in filter(None, assignments)}
        return Command(found, assigned, background)

    def _builtin(self, found: list[str], raw: list[str]) -> bool:
        name, *arguments = found
        if name == "unset":
            for variable in arguments:
                self._set(variable, None)
                self._exported.discard(variable)
        elif name == "set":
            for word in arguments:
                if re.fullmatch(r"[-+]\w*a\w*", word):
                    self._exports_all = word[0] == "-"
            if "allexport" in arguments:
                self._exports_all = "+o" not in arguments
        elif name in ("read", "mapfile", "readarray"):
            self._forget(arguments)
        elif name == "let" or raw[0].startswith("(("):
            self._forget(re.findall(r"\b(\w+) *(?:[-+*/]?=(?!=)|\+\+|--)", " ".join(raw)))
        else:
            return False
        return True

    def _declare(self, builtin: str, raw: list[str]) -> None:
        flags = "".join(word for word in raw if word.startswith("-"))
        for word in raw:
            if match := ASSIGNMENT.fullmatch(word):
                name = match[1]
                self._set(name, self._assigned_value(match))
            else:
                name, equals, value = self.expander.text(word).partition("=")
                if equals:
                    self._set(name, value)
            if builtin == "export" and "n" in flags:
                self._exported.discard(name)
            elif builtin == "export" or "x" in flags:
                self._exported.add(name)

    def _assigned_value(self, match: re.Match[str]) -> str:
        name, appends, word = match.groups()
        value = self.expander.text(word)
        if not appends:
            return value
        gap = " " if word.startswith("(") else ""
        return self.expander.text(f'"${name}"') + gap + value

    def _set(self, name: str, value: str | None) -> None:
        if self._blocks:
            self._blocks[-1].setdefault(name, self.values.get(name))
        if value is None:
            self.values.pop(name, None)
        else:
            self.values[name] = value
        if self._exports_all:
            self._exported.add(name)

    def _forget(self, names: list[str]) -> None:
        for name in names:
            self._set(name, f"${{{name}}}")

    def _close_block(self) -> None:
        earlier = self._blocks.pop() if self._blocks else {}
        self.expander.budget.spend(len(earlier))
        self._forget([name for name, value in earlier.items() if self.values.get(name) != value])


def _is_test(raw: list[str]) -> bool:
    """After any other command, `&&` is taken to go on."""
    return bool(raw) and (raw[0] == "test" or raw[0].startswith(("[", "((")) or raw[-1] == "]]")
