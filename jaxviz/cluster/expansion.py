"""The value of a shell word, as far as text alone gives it.

What cannot be known stays as written, so a dollar sign in a result marks it as unknown.
"""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

from jaxviz import limits
from jaxviz.cluster import words

# docs/cluster.md states the same number.
SCRIPT_CHARACTERS = 200_000

_DEEPEST = 12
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
        return "".join(self._piece(p, quoted, depth + 1) for p in words.pieces(word, quoted=quoted))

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
        for command, _ in words.split(text):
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
