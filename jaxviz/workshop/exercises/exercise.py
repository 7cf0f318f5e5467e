"""An exercise, its verdict on an answer, and the mesh and pictures that exercises share."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from jaxviz.checks.report import Finding
from jaxviz.display import RENDERERS, Illustrated, Renderer
from jaxviz.figures import cards
from jaxviz.figures.device_map import draw_device_map, fullest
from jaxviz.figures.layout import ArrayPanel, draw_side_by_side
from jaxviz.figures.theme import Figure
from jaxviz.hardware import machine
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning.plan import Plan
from jaxviz.steps import dry_run as compiled
from jaxviz.steps.run import DryRun
from jaxviz.text import size

MESH = {"data": 4, "model": 2}
DEVICES = 8
_LABELS = {True: "✓ Right.", False: "✗ Not right yet.", None: "○ Not yet tried."}
_STYLES = {True: "ok", False: "error", None: "note"}


class Verdict(Illustrated):
    """What an exercise says about an answer. It is true only if the answer passed.

    Attributes:
        passed: True, False, or None for an answer not yet tried.
        hint: Plain text for the learner.
        picture: Anything that a notebook can show, or None.

    Example:
        >>> from jaxviz.workshop.exercises import Verdict
        >>> Verdict(False, "Split the rows.")
        ✗ Not right yet. Split the rows.
    """

    def __init__(self, passed: bool | None, hint: str = "", picture: Any = None) -> None:
        self.passed = None if passed is None else bool(passed)
        self.hint, self.picture = hint, picture

    def __bool__(self) -> bool:
        return bool(self.passed)


RENDERERS[Verdict] = Renderer(
    text=lambda verdict: f"{_LABELS[verdict.passed]} {verdict.hint}".rstrip(),
    card=lambda verdict: cards.STYLE + cards.notice(str(verdict), _STYLES[verdict.passed]),
    figures={"picture": lambda verdict: verdict.picture},
)


class WrongAnswer(Exception):
    """Ends a judge early. Its arguments are the hint and, if there is one, the picture."""


class Exercise:
    """A question that checks its own answer.

    Args:
        judge: Takes the answer, in one or more parts, and returns a `Verdict`.
        given: Material for the learner, kept as the attribute `given`.
        start: A faulty answer for the learner to edit. Unedited, it counts as not yet tried.
        picture: Shown with any failed or untried answer that has no picture of its own.

    Example:
        >>> from jaxviz.workshop.exercises import Exercise, Verdict
        >>> Exercise(lambda n: Verdict(n == 8, "Multiply the axis sizes.")).check(6)
        ✗ Not right yet. Multiply the axis sizes.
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
        """Judge an answer. Nothing is remembered between calls.

        Args:
            *answer: As many parts as the judge takes. `...` means not yet tried.

        Returns:
            A `Verdict`. If trying the answer raises, the error becomes the hint.

        Example:
            >>> from jaxviz.workshop.exercises import Exercise, Verdict
            >>> Exercise(lambda n: Verdict(n == 8)).check(8).passed
            True
        """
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
            verdict = Verdict(False, *wrong.args)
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
    """Compare the printed forms, since `==` raises on trees that hold arrays."""
    return type(answer) is type(start) and str(answer).split() == str(start).split()


def _watched(answer: Any, blanks: list[object]) -> Any:
    """Wrap a function to note in `blanks` when it returns `...`, which only calling it reveals."""
    if not inspect.isfunction(answer):
        return answer

    @functools.wraps(answer)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (result := answer(*args, **kwargs)) is ...:
            blanks.append(result)
        return result

    return call


def simulated() -> list[Any]:
    """Exercises avoid accelerators, so that everyone in a room gets the same verdict."""
    return list(machine.setup(DEVICES).simulated[:DEVICES])


def device_map(placement: Placement, only: str | None = None) -> Figure:
    return Figure(draw_device_map(placement, only=only))


def side_by_side(*panels: ArrayPanel) -> Figure:
    caption = "A preview on planned devices. Each shard lists the devices that hold it."
    if any(panel.marked for panel in panels):
        caption += " ✗ marks a shard that differs from the target."
    return Figure(draw_side_by_side(panels, caption))


def described(leaf: Leaf) -> ArrayPanel:
    return ArrayPanel(leaf, leaf.path, f"{leaf.info.type_text} {leaf.spec}")


def dry_run(fn: Any, *args: Any, **options: Any) -> DryRun:
    """Compile with the CPU compiler, which everyone has. Uncounted traffic fails the answer."""
    run = compiled.dry_run(fn, *args, compiler="cpu", **options)
    if run.is_partial or run.unknown:
        hint = "Not all of the traffic can be counted. Keep collectives out of while and cond."
        raise WrongAnswer(hint, run.figure("sources"))
    return run


def problem(finding: Finding) -> str:
    """A finding without its fix, which is the learner's to find."""
    return f"{finding.where}: {finding.message}" if finding.paths else finding.message


def plan_on(devices: int, mesh: Any, rules: Any) -> Plan:
    require(mesh, Mapping, "the mesh as a dict of axis sizes, such as {'data': 4, 'model': 2}")
    require(rules, Mapping, "the rules as a dict, such as {'kernel': P(None, 'model')}")
    plan = Plan(mesh, rules)
    if (number := plan.device_mesh.size) != devices:
        raise WrongAnswer(f"The axis sizes multiply to {number:,}, and must give {devices:,}.")
    return plan


def preview_within(budget: int, plan: Plan, tree: Any, only: str | None = None) -> Placement:
    """Preview a plan. If it is invalid or over budget, fail the answer and say where to start.

    `only` filters the picture, since optimizer moments repeat their parameters' rows.
    """
    placement, findings = plan.preview(tree), plan.check(tree).findings
    is_over = fullest(placement) > budget
    # A rule that never applies is no reason to fail, but it may be why the plan does.
    if findings and (is_over or findings[0].severity == "error"):
        raise WrongAnswer(problem(findings[0]), device_map(placement, only))
    if is_over:
        devices = len(placement.devices)
        # On a tie take the shortest path, which is the parameter's and not a moment's.
        worst = max(placement, key=lambda x: (x.shard_bytes - x.nbytes / devices, -len(x.path)))
        raise WrongAnswer(
            f"Each device would hold {size(fullest(placement))}, and the budget is {size(budget)}. "
            f"Start with {worst.path}: as {worst.spec} it takes {size(worst.shard_bytes)} a "
            f"device, and each shard exists {worst.info.replicas:,} times.",
            device_map(placement, only),
        )
    return placement
