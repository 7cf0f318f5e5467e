"""What a check returns, and how it says what it could not see."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

from jaxviz.display import Illustrated, pictures
from jaxviz.placement import patterns
from jaxviz.placement.records import Placement
from jaxviz.text import count, listed, printable

Severity = Literal["error", "warning", "note"]

# The names of the types of leaves that are not arrays.
_STAGES = {"Compiled", "Lowered", "Traced"}
# Models keep such leaves beside their arrays, and none of them stands for an array.
_SETTINGS = {"bool", "int", "float", "complex", "str", "bytes", "type", "_ScalarMeta"}
_FUNCTIONS = {"function", "method", "partial", "PjitFunction", "custom_jvp", "custom_vjp", "ufunc"}
_REVEAL_FIX = "pass the arrays that it holds, or register its class as a pytree."


@dataclass(frozen=True)
class Finding:
    """One thing that a check found.

    Attributes:
        code: A fixed name for this kind of finding, such as "mixed-devices".
        severity: An "error" means that JAX will raise or that values are wrong. A "warning" means
            that the code runs, but almost surely not as meant. A "note" is harmless.
        paths: The leaves that it is about.
        message: What was found.
        fix: What to do about it.

    Example:
        >>> [finding] = jv.check_specs({"w": np.ones(6)}, P("data"), {"data": 4}).findings
        >>> finding.code, finding.severity, finding.paths
        ('indivisible', 'error', ('w',))
    """

    code: str
    severity: Severity
    paths: tuple[str, ...]
    message: str
    fix: str

    @property
    def where(self) -> str:
        """The paths as short text, with repeated layers folded."""
        total = f" ({count(len(self.paths), 'leaf')})" if len(self.paths) > 1 else ""
        return listed(patterns.folded_globs(self.paths)) + total

    @property
    def heading(self) -> str:
        """The severity, the code and the paths on one line."""
        return f"{self.severity}  {self.code}  {self.where}".rstrip()

    def __str__(self) -> str:
        return printable(f"{self.heading}\n{self.message}\nFix: {self.fix}")


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Join findings that differ only in their paths."""
    paths: defaultdict[Finding, list[str]] = defaultdict(list)
    for finding in findings:
        paths[replace(finding, paths=())] += finding.paths
    return [replace(finding, paths=tuple(dict.fromkeys(names))) for finding, names in paths.items()]


@dataclass(frozen=True, repr=False)
class Report(Illustrated):
    """What a check returns. It is always truthy, so read `ok` for the verdict.

    Attributes:
        findings: Errors first, then warnings, then notes.
        ignored: The findings that `ignoring` set aside. They do not count towards `ok`.

    Example:
        >>> report = jv.check({"w": jnp.ones(8)})
        >>> report.ok, report.findings
        (True, ())
    """

    findings: Sequence[Finding] = ()
    ignored: tuple[Finding, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        # Any iterable is accepted, in any order. This is how a frozen dataclass converts a field.
        ordered = sorted(self.findings, key=lambda f: get_args(Severity).index(f.severity))
        object.__setattr__(self, "findings", tuple(ordered))

    @property
    def ok(self) -> bool:
        """True when there is no error and no warning."""
        return all(finding.severity == "note" for finding in self.findings)

    def ignoring(self, code: str, glob: str | None = None) -> Self:
        """Set aside findings that are deliberate, so that the others can still fail a test.

        Args:
            code: The kind of finding, such as "large-replicated".
            glob: Only for the leaves that this matches, as a plan's rule would, or that lie under
                a match. A finding about other leaves too stays for those.

        Returns:
            A report of the same type, which names what was ignored.

        Example:
            >>> report = jv.check_specs({"a": np.ones(6), "b": np.ones(6)}, P("x"), {"x": 4})
            >>> report.ignoring("indivisible", "a").findings[0].paths
            ('b',)
            >>> report.ignoring("indivisible").ok
            True
        """
        if not isinstance(code, str) or not isinstance(glob, str | None):
            raise TypeError(
                "ignoring takes one code and at most one glob, as in "
                "report.ignoring('large-replicated', 'router/*'). For more, call it again."
            )
        kept, ignored = [], list(self.ignored)
        for finding in self.findings:
            if finding.code != code.strip().lower():
                kept.append(finding)
            elif glob is None:
                ignored.append(finding)
            else:
                selected = patterns.matching_subtrees(glob, finding.paths)
                matched = tuple(path for n, path in enumerate(finding.paths) if n in selected)
                others = tuple(path for n, path in enumerate(finding.paths) if n not in selected)
                if matched:
                    ignored.append(replace(finding, paths=matched))
                if others or not matched:
                    kept.append(replace(finding, paths=others))
        return replace(self, findings=kept, ignored=tuple(ignored))

    def raise_if_failed(self) -> None:
        """Stop a script or a test unless the report is `ok`.

        Raises:
            AssertionError: With the text of every finding.

        Example:
            >>> jv.check({"w": jnp.ones(8)}).raise_if_failed()
        """
        if not self.ok:
            raise AssertionError(str(self))

    def figure(self) -> Any:
        """Draw the figure that goes with the findings.

        Returns:
            A plotly figure, or None if this check draws none.

        Example:
            >>> figure = jv.check_transfers(jax.devices()[:2], progress=False).figure()
        """
        return next(iter(pictures(self)), None)


def coverage_findings(placement: Placement) -> Iterator[Finding]:
    """A warning for a tree with no array, or a note of the objects that may hide some."""
    others = [info for info in placement.alike if info.status == "not-array"]
    kinds = list(dict.fromkeys(info.dtype for info in others))
    opaque = [info for info in others if info.dtype not in _SETTINGS | _FUNCTIONS]
    reasons = " ".join(dict.fromkeys(info.note for info in opaque))
    if len(others) == len(placement.alike):
        held = f"The tree holds only: {listed(kinds)}." if kinds else "The tree is empty."
        fix = _REVEAL_FIX if opaque else "pass the arrays themselves, such as the training state."
        if _STAGES.intersection(kinds):
            reasons = "That is a program, not a tree of arrays."
            fix = "pass the arrays that it takes or returns. jv.dry_run examines a program."
        message = f"No array was found, so nothing was checked. {held} {reasons}".rstrip()
        yield Finding("nothing-checked", "warning", (), message, fix)
    elif opaque:
        paths = tuple(path for info in opaque for path in placement.alike[info])
        message = f"Not checked: {listed([info.dtype for info in opaque])}. {reasons}"
        yield Finding(
            "partly-checked", "note", paths, message, f"if it holds arrays, {_REVEAL_FIX}"
        )
