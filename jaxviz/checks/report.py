"""What a check returns."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from jaxviz.display import Illustrated, pictures
from jaxviz.placement import folding
from jaxviz.text import count, listed

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """An error means JAX will raise, a warning is almost surely a mistake, a note is harmless."""

    code: str
    severity: Severity
    paths: tuple[str, ...]
    message: str
    fix: str

    @property
    def where(self) -> str:
        total = f" ({count(len(self.paths), 'leaf')})" if len(self.paths) > 1 else ""
        return listed(folding.labels(self.paths)) + total

    def __str__(self) -> str:
        heading = f"{self.severity}  {self.code}  {self.where}".rstrip()
        return f"{heading}\n{self.message}\nFix: {self.fix}"


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Findings that differ only in their paths, as one."""
    paths: defaultdict[Finding, list[str]] = defaultdict(list)
    for finding in findings:
        paths[replace(finding, paths=())] += finding.paths
    return [replace(finding, paths=tuple(dict.fromkeys(names))) for finding, names in paths.items()]


@dataclass(frozen=True, repr=False)
class Report(Illustrated):
    """Findings, worst first."""

    findings: Sequence[Finding] = ()

    def __post_init__(self) -> None:
        # Any iterable is accepted, in any order. This is how a frozen dataclass converts a field.
        ordered = sorted(self.findings, key=lambda f: get_args(Severity).index(f.severity))
        object.__setattr__(self, "findings", tuple(ordered))

    @property
    def ok(self) -> bool:
        """True when there is no error and no warning."""
        return all(finding.severity == "note" for finding in self.findings)

    def raise_if_failed(self) -> None:
        """Raise AssertionError with every finding, unless `ok`."""
        if not self.ok:
            raise AssertionError(str(self))

    def figure(self) -> Any:
        """The plotly figure that goes with the findings, or None if this check draws none."""
        return next(iter(pictures(self)), None)
