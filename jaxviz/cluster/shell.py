"""The simple commands of a shell script, found by reading it. Nothing is executed."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from jaxviz import limits

# shlex alone ends a word at any "#" and knows neither $(...) nor here-documents.
_TOKEN = re.compile(
    r"""
      \#[^\n]*
    | (?<!<)<<-?[ \t]*['"\\]?(?P<heredoc>[A-Za-z_]\w*)['"]?
    | (?P<word>(?:
          \$\((?:[^()]|\([^()]*+\))*+\) | `[^`]*+` | '[^']*+' | "(?:\\.|[^"\\])*+"
        | \\. | [<>]& | &> | <<< | <(?!<) | [^\s;&|()'"\\<]
      )++)
    | (?P<end>&&|[;&|()\n])
    """,
    re.VERBOSE | re.DOTALL,
)
_KEYWORDS = {"if", "then", "else", "elif", "do", "while", "until", "{", "!", "export", "env"}
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, str]
    background: bool


def commands(text: str, watched: tuple[str, ...], most: int) -> Iterator[Command]:
    """Each command with the script's own variables filled in, and the `watched` ones' values.

    A variable whose value cannot be known stays as written, dollar sign and all. Variables may
    expand to `most` characters in all.
    """
    known: dict[str, str] = {}
    expanded = 0

    def value(match: re.Match[str]) -> str:
        nonlocal expanded
        found = known.get(match[1] or match[2], match[0])
        expanded += len(found)
        limits.require(expanded, most, "characters from variables", "Shorten the script.")
        return found

    for raw, background in _split(text.replace("\\\n", " ")):
        assigned: dict[str, str] = {}
        words: list[str] = []
        for word in raw:
            filled = _unquoted(_VARIABLE.sub(value, word))
            if not words and (match := re.fullmatch(r"(\w+)=(.*)", filled, re.DOTALL)):
                assigned[match[1]] = match[2]
            elif words or word not in _KEYWORDS:
                words += filled.split() if word.startswith("$") else [filled]
        if not words:
            # Two values may come from two branches, and which one runs is not known.
            known.update({n: v if known.get(n, v) == v else f"${n}" for n, v in assigned.items()})
            continue
        if words[0] == "unset":
            for name in words[1:]:
                known.pop(name, None)
        values = {n: assigned.get(n, known.get(n, "")) for n in watched}
        yield Command(words, values, background)


def _split(text: str) -> Iterator[tuple[list[str], bool]]:
    text += "\n"
    words: list[str] = []
    position, heredoc = 0, None
    while token := _TOKEN.search(text, position):
        position = token.end()
        heredoc = token["heredoc"] or heredoc
        if token["word"]:
            words.append(token["word"])
        elif token["end"]:
            yield words, token["end"] == "&"
            words = []
            if heredoc and token["end"] == "\n":
                closing = re.compile(rf"^[ \t]*{heredoc}$", re.MULTILINE).search(text, position)
                position, heredoc = closing.end() if closing else len(text), None


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word)) if re.search(r"""['"\\]""", word) else word
    except ValueError:  # Quotes nested in $(...); such a word is never an option's number.
        return word
