"""Reading a shell script into commands, words and variables. Nothing is executed.

There are three layers. `_split_commands` cuts the text into words as they are written; shlex would
end a word at any "#", and knows neither $(...) nor here-documents. `Expander` gives a word its
value. `Shell` follows the variables from one command to the next. What cannot be known stays as
written, so a dollar sign in a result marks it as unknown.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import NamedTuple

from jaxviz import limits

# The manual states the same number.
SCRIPT_CHARACTERS = 200_000

# Splitting text into commands and words.
_CLOSERS = {"'": "'", '"': '"', "`": "`", "${": "}", "$(": ")", "(": ")"}
_MARK_IN_QUOTES = re.compile(r"""\\.|\$[({]|["`]""", re.DOTALL)
_MARK = re.compile(r"""\\.|\$[({]|["`'()}]|(?<=\s)\#[^\n}]*""", re.DOTALL)
# A bracket that starts a value opens an array, and two open arithmetic.
_PIECE = re.compile(
    r"""
      (?P<opener>['"`] | \$[({] | (?<![^=])\( | \((?=\())
    | \\. | \$(?:[A-Za-z_]\w*|[\d@*\#?!$])? | [<>]& | &> | <<< | <(?!<)
    | [^\s;&|()'"`\\<>$]+ | >
    """,
    re.VERBOSE | re.DOTALL,
)
_BETWEEN = re.compile(
    r"""
      \#[^\n]*
    | <<(?!<)-?[ \t]*['"\\]?(?P<heredoc>[\w.-]+)['"]?
    | (?P<end>&& | \|\| | ;; | &(?!>) | [;|)\n] | \((?!\())
    """,
    re.VERBOSE,
)
_IN_QUOTES = re.compile(r"(?P<opener>`|\$[({])|\\.|\$(?:[A-Za-z_]\w*|[\d@*])?|[^\\$`]+", re.DOTALL)


# Expanding a word.
_DEEPEST = 12  # Quotes and expansions nested further count as unknown, which bounds the recursion.
_BREAK = "\0"  # Parts the words that one word expands to.
_PARAMETER = re.compile(r"\$\{?(\w+)(\[[@*]\])?(?:(:?[-=?])(.*))?\}|\$(\w+)", re.DOTALL)
_SEQUENCE = re.compile(r"""seq -s ?['"]?,['"]? (\d{1,3}) (\d{1,3})""")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),  # The shell rounds towards zero.
    ast.Mod: lambda a, b: a - b * int(a / b),
}

# Following variables.
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPENS = {"if", "while", "until", "for", "case", "{"}
_SWITCHES = {"else", "elif"}
_CLOSES = {"fi", "done", "esac", "}"}
_KEYWORDS = _OPENS | _SWITCHES | _CLOSES | {"then", "do", "!", "time", "exec", "eval", "env"}
_DECLARES = {"export", "declare", "typeset", "local", "readonly"}


class UnclosedError(Exception):
    """A quote, bracket or here-document is opened and never closed."""


def _split_commands(text: str) -> Iterator[tuple[list[str], str]]:
    """Each command's words, and the operator that ends it."""
    text = f"{text}\n".replace("\\\n", " ") + "\n"
    words: list[str] = []
    position, heredoc = 0, None
    while position < len(text):
        if not (token := _BETWEEN.match(text, position)):
            word = "".join(_pieces(text, position))
            position += len(word) or 1
            if word:
                words.append(word)
            continue
        position = token.end()
        heredoc = token["heredoc"] or heredoc
        if token["end"]:
            yield words, token["end"]
            words = []
        if heredoc and token["end"] == "\n":
            closing = re.compile(rf"^[ \t]*{re.escape(heredoc)}$", re.M).search(text, position)
            if not closing:
                raise UnclosedError(f"No line is exactly {heredoc[:30]!r}. Is there a space?")
            position, heredoc = closing.end(), None


def _pieces(text: str, position: int = 0, *, quoted: bool = False) -> Iterator[str]:
    """The parts of the word at `position`: quotes, expansions, escapes and plain text."""
    while piece := (_IN_QUOTES if quoted else _PIECE).match(text, position):
        position = _end_of_quote(text, piece) if piece["opener"] else piece.end()
        yield text[piece.start() : position]


def _end_of_quote(text: str, opener: re.Match[str]) -> int:
    """Where the quote or bracket ends, past any that it holds."""
    awaited, position = [_CLOSERS[opener[0]]], opener.end()
    while awaited:
        if awaited[-1] == "'":
            mark = re.compile("'").search(text, position)
        else:
            mark = (_MARK_IN_QUOTES if awaited[-1] == '"' else _MARK).search(text, position)
        if not mark:
            raise UnclosedError(f"{text[opener.start() :][:30]!r} is never closed.")
        position = mark.end()
        if mark[0] == awaited[-1]:
            awaited.pop()
        elif mark[0] in _CLOSERS:
            awaited.append(_CLOSERS[mark[0]])
    return position


@dataclass
class Budget:
    """Counts what variables expand to, which can double with every line."""

    spent: int = 0

    def spend(self, characters: int) -> None:
        self.spent += characters
        fix = "Shorten the script."
        limits.require(self.spent, SCRIPT_CHARACTERS, "characters from variables", fix)


@dataclass
class Expander:
    """With `defaults`, a variable that the script has not set counts as unset in ${NAME:-8}."""

    values: dict[str, str]
    defaults: bool
    budget: Budget

    def fields(self, word: str) -> list[str]:
        """The arguments that a word becomes."""
        return [field for field in self._word(word, False, 0).split(_BREAK) if field]

    def text(self, word: str) -> str:
        """The value that a word gives to a variable."""
        return self._word(word, False, 0).replace(_BREAK, " ")

    def _word(self, word: str, quoted: bool, depth: int) -> str:
        if depth > _DEEPEST:
            return "$…"
        return "".join(self._piece(p, quoted, depth + 1) for p in _pieces(word, quoted=quoted))

    def _piece(self, piece: str, quoted: bool, depth: int) -> str:
        if piece[0] == "\\":
            return piece if quoted and piece[1] not in '$`"\\' else piece[1]
        if piece[0] in "$`":
            value = self._expansion(piece, depth)
            return value if quoted and "[@]" not in piece else re.sub(r"\s+", _BREAK, value)
        if quoted or piece[0] not in "'\"(" or piece.startswith("(("):
            return piece
        if piece[0] == "(":
            return self._line(piece[1:-1], depth)
        return piece[1:-1] if piece[0] == "'" else self._word(piece[1:-1], True, depth)

    def _line(self, text: str, depth: int) -> str:
        found = []
        for command, _ in _split_commands(text):
            found += [self._word(word, False, depth) for word in command]
        return " ".join(found)

    def _expansion(self, piece: str, depth: int) -> str:
        if piece.startswith("$(("):
            return self._arithmetic(self._word(piece[3:-2], True, depth))
        if piece.startswith(("$(", "`")):
            command = piece[:-1].removeprefix("$(").removeprefix("`").strip()
            if command[:4] == "seq " and (ends := _SEQUENCE.fullmatch(self._line(command, depth))):
                return ",".join(map(str, range(int(ends[1]), int(ends[2]) + 1)))
            return "$({}…)".format(re.split(r"[^\w/.-]", command)[0])
        if not (match := _PARAMETER.fullmatch(piece)):
            return "$…" if re.search(r"""[\s'"]""", piece) else piece
        name, test = match[1] or match[5], match[3] or ""
        value = self.values.get(name)
        # Slurm sets more variables than are modelled, so one of its own may well have a value.
        unset = value is None and self.defaults and not name.startswith("SLURM_")
        if test.endswith(("-", "=")) and (unset or (value == "" and test[0] == ":")):
            value = self._line(match[4], depth)
            if test.endswith("="):
                self.values[name] = value
        if value is None:
            return f"${{{name}}}"
        self.budget.spend(len(value))
        return value

    def _arithmetic(self, expression: str) -> str:
        def number(name: re.Match[str]) -> str:
            value = self.values.get(name[1], "")
            return value if re.fullmatch(r"\d{1,18}", value) else name[1]

        expression = re.sub(r"(?:\$\{)?([A-Za-z_]\w*)\}?", number, "".join(expression.split()))
        # Only short sums of digits reach Python's parser, and none is executed.
        if re.fullmatch(r"[\d()+*/%-]{1,100}", expression):
            try:
                return str(_integer(ast.parse(expression).body[0]))
            except (SyntaxError, ZeroDivisionError):
                pass
        return f"$(({expression}))"


def _integer(node: ast.AST) -> int:
    match node:
        case ast.Expr(value):
            return _integer(value)
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_integer(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_integer(left), _integer(right))
    raise SyntaxError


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
        for raw, end in _split_commands(text):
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
