"""Opening a saved plan, snapshot or dry run."""

from os import PathLike
from typing import TYPE_CHECKING, Any

import msgspec

from jaxviz import limits
from jaxviz.placement import documents
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning import export
from jaxviz.planning.plan import Plan

if TYPE_CHECKING:
    from jaxviz.steps.run import DryRun


def load(path: str | PathLike[str]) -> "Placement | Plan | DryRun":
    """Open a file that jaxviz saved. No device is needed.

    Args:
        path: A file written by `plan.save`, `placement.save` or `run.save`.

    Returns:
        The `Plan`, the `Placement` or the dry run.

    Example:
        >>> jv.Plan("data=4, model=2").save("plan.json")
        >>> dict(jv.load("plan.json").mesh)
        {'data': 4, 'model': 2}
    """
    try:
        kind, document = documents.read(path)
        if kind == documents.PLAN:
            return Plan(**export.read_plan(document))
        if kind == documents.RUN:
            return _read_run(document)
        return Placement(tuple(Leaf(*fields) for fields in documents.read_snapshot(document)))
    except msgspec.ValidationError as error:
        raise ValueError(
            f"Cannot open {path}: it is corrupt: {error}. Correct that, or save it again."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot open {path}: {error}") from error


def _read_run(document: Any) -> "DryRun":
    with limits.needing_internals("Opening a dry run"):
        from jaxviz.steps import run_file
        from jaxviz.steps.run import DryRun
    return run_file.read(document, DryRun)
