"""`check`: the mistakes that a tree's placement alone reveals."""

from collections.abc import Iterator
from typing import Any

from jaxviz.checks import annotations, axis_types, coverage, mixed_devices, optimizer, replication
from jaxviz.checks.fit import spec_findings
from jaxviz.checks.report import Finding, Report, merged
from jaxviz.placement import moments
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Placement


def check(tree: Any) -> Report:
    """Find leaves that are on the wrong devices, replicated by accident, or unusable.

    Args:
        tree: Any tree of arrays, or a `Placement`. Only metadata is read.

    Returns:
        A `Report`.

    Example:
        >>> first, second = jax.devices()[:2]
        >>> tree = {"w": jax.device_put(np.ones((8, 8)), first)}
        >>> tree["b"] = jax.device_put(np.ones(8), second)
        >>> [(finding.code, finding.paths) for finding in jv.check(tree).findings]
        [('mixed-devices', ('b',))]
    """
    placement = inspect(tree)
    alike = placement.alike
    owners = moments.owners(placement)
    mismatches = list(optimizer.findings(placement, owners))
    explained = {path for finding in mismatches for path in finding.paths}
    strays = list(mixed_devices.findings(placement, owners, explained))
    elsewhere = {path for finding in strays for path in finding.paths}
    findings = [
        *coverage.findings(placement),
        *_unplaced(alike),
        *_unusable(alike),
        *strays,
        *axis_types.findings(placement, elsewhere),
        *mismatches,
        *replication.findings(placement, owners),
        *annotations.findings(alike),
        *_aliased(placement),
    ]
    return Report(merged(findings))


def _unplaced(alike: dict[LeafInfo, list[str]]) -> Iterator[Finding]:
    statuses = {info.status for info in alike} - {"not-array"}
    if statuses and statuses <= {"host", "unplaced"}:
        message = "No array is on a device yet, so there is no placement to judge."
        fix = "check the tree once it is placed, or judge a plan for it with plan.check(tree)."
        yield Finding("partly-checked", "note", (), message, fix)


def _unusable(alike: dict[LeafInfo, list[str]]) -> Iterator[Finding]:
    for info, paths in alike.items():
        if info.status == "deleted":
            message = "Donated or deleted, but still in the tree: the next use raises."
            fix = "keep the tree that the donating call returned, or stop donating this argument."
            yield Finding("deleted", "error", tuple(paths), message, fix)
        elif info.status == "invalid" and info.mesh:
            yield from spec_findings(tuple(paths), info.shape, info.entries, info.mesh.sizes)


def _aliased(placement: Placement) -> Iterator[Finding]:
    tied = [leaf for leaf in placement if leaf.tied_to and leaf.status == "placed"]
    if tied:
        paths = tuple(path for leaf in tied for path in (leaf.tied_to, leaf.path) if path)
        message = (
            "One array is at several paths. Its bytes count once, and donating the tree raises."
        )
        yield Finding("aliased", "note", paths, message, "before donating, copy one with jnp.copy.")
