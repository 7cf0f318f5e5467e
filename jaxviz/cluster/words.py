"""Splitting shell text into commands and words, as written. Nothing is executed.

shlex alone ends a word at any "#", and knows neither $(...) nor here-documents.
"""

import re
from collections.abc import Iterator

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


class UnclosedError(Exception):
    """A quote, bracket or here-document is opened and never closed."""


def split(text: str) -> Iterator[tuple[list[str], str]]:
    """Each command's words, and the operator that ends it."""
    text = f"{text}\n".replace("\\\n", " ") + "\n"
    words: list[str] = []
    position, heredoc = 0, None
    while position < len(text):
        if not (token := _BETWEEN.match(text, position)):
            word = "".join(pieces(text, position))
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


def pieces(text: str, position: int = 0, *, quoted: bool = False) -> Iterator[str]:
    """The parts of the word at `position`: quotes, expansions, escapes and plain text."""
    while piece := (_IN_QUOTES if quoted else _PIECE).match(text, position):
        position = _end(text, piece) if piece["opener"] else piece.end()
        yield text[piece.start() : position]


def _end(text: str, opener: re.Match[str]) -> int:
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
