"""Opening a saved plan or snapshot."""

from os import PathLike

import msgspec

from jaxviz.placement import files
from jaxviz.placement.records import Placement, load_snapshot
from jaxviz.planning import plan_file
from jaxviz.planning.plan import Plan


def load(path: str | PathLike[str]) -> Placement | Plan:
    """Open a file written by `placement.save` or `plan.save`. No device is needed."""
    try:
        kind, document = files.read(path)
        return Plan(**plan_file.read(document)) if kind == files.PLAN else load_snapshot(document)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"Cannot open {path}: it is corrupt: {error}. Correct that, or save it again."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot open {path}: {error}") from error
