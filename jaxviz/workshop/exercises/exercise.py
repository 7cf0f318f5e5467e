"""An exercise, and the verdict that it gives on an answer."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from jaxviz.display import Illustrated, pictures
from jaxviz.figures import cards
from jaxviz.hardware import machine

_LABELS = {True: ("✓ Right.", "ok"), False: ("✗ Not right yet.", "error")}
_UNTRIED = ("○ Not yet tried.", "note")


class Verdict(Illustrated):
    """`passed` is None for an answer not yet tried. `picture` is anything a notebook can show."""

    def __init__(self, passed: bool | None, hint: str = "", picture: Any = None) -> None:
        self.passed = None if passed is None else bool(passed)
        self.hint, self.picture = hint, picture

    def __bool__(self) -> bool:
        return bool(self.passed)

    @property
    def _label(self) -> tuple[str, str]:
        return _UNTRIED if self.passed is None else _LABELS[self.passed]

    def __repr__(self) -> str:
        return f"{self._label[0]} {self.hint}".rstrip()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        card = cards.STYLE + cards.notice(str(self), self._label[1])
        return {"text/plain": str(self), "text/html": card}


pictures.register(Verdict, lambda verdict: [] if verdict.picture is None else [verdict.picture])


class WrongAnswer(Exception):
    """Ends a judge early. The message is the hint."""

    def __init__(self, hint: str, picture: Any = None) -> None:
        super().__init__(hint)
        self.picture = picture


class Exercise:
    """`judge` takes an answer and returns a `Verdict`.

    `given` is material for the learner. `start` is the faulty answer that the learner is to edit.
    `picture` is shown with any failed or untried answer that has no picture of its own.
    """

    def __init__(
        self,
        judge: Callable[..., Verdict],
        *,
        given: Any = None,
        start: Any = ...,
        picture: Any = None,
    ) -> None:
        self.given = given
        self._judge, self._start, self._picture = judge, start, picture

    def check(self, *answer: Any) -> Verdict:
        """The verdict on an answer, in as many parts as the judge takes. Nothing is remembered."""
        if not answer or any(part is ... for part in answer):
            return self._untried("Put your answer in place of the three dots")
        if _is_same(answer[0], self._start):
            return self._untried("Edit the answer")
        blanks: list[object] = []
        try:
            self._require_parts(answer)
            with machine.under_mesh(None):  # An earlier cell may have set a mesh of its own.
                verdict = self._judge(*(_watched(part, blanks) for part in answer))
        except WrongAnswer as wrong:
            verdict = Verdict(False, str(wrong), wrong.picture)
        except (Exception, SystemExit) as error:
            message = textwrap.shorten(str(error), 500, placeholder=" …")
            verdict = Verdict(False, f"Trying your answer raised {type(error).__name__}: {message}")
        if blanks:
            return self._untried("Return your answer in place of the three dots")
        if not isinstance(verdict, Verdict):
            raise TypeError(
                f"The judge returned {verdict!r:.40}. It must return Verdict(passed, hint)."
            )
        if not verdict and verdict.picture is None:
            return Verdict(verdict.passed, verdict.hint, self._picture)
        return verdict

    def _untried(self, action: str) -> Verdict:
        return Verdict(None, f"{action}, and run the cell again.", self._picture)

    def _require_parts(self, answer: tuple[Any, ...]) -> None:
        signature = inspect.signature(self._judge)
        try:
            signature.bind(*answer)
        except TypeError:
            raise WrongAnswer(f"Call check({', '.join(signature.parameters)}).") from None


def require(answer: Any, kind: Any, wanted: str) -> None:
    if not isinstance(answer, kind):
        raise WrongAnswer(f"Give {wanted}. Yours is of type {type(answer).__name__}.")


def _is_same(answer: Any, start: Any) -> bool:
    """Compared as printed, since `==` on trees that hold arrays would raise."""
    return type(answer) is type(start) and str(answer).split() == str(start).split()


def _watched(answer: Any, blanks: list[object]) -> Any:
    """A function's dots show only when it is called, deep inside a judge or inside JAX."""
    if not inspect.isfunction(answer):
        return answer

    @functools.wraps(answer)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (result := answer(*args, **kwargs)) is ...:
            blanks.append(result)
        return result

    return call
