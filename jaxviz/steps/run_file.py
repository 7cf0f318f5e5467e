"""The format of a saved dry run. It follows the fields of `DryRun` and of the records in it.

So a field that is added later needs a default, which older files then get. Version 2
added `functions` and `unknown`, has `workload` for `training`, and its `sources` have only the
step's lines.
"""

from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields, replace
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import msgspec

from jaxviz.placement import documents
from jaxviz.placement.records import Leaf, Placement
from jaxviz.steps.records import Value, Values
from jaxviz.steps.workload import training_workload

if TYPE_CHECKING:
    from jaxviz.steps.run import DryRun

_Index = Annotated[int, msgspec.Meta(ge=0)]
_LARGEST = 1e100  # Past this, adding numbers up or wording them could overflow.


class _Values(documents.Layouts):
    """As in `Values`, but a form refers to its layout, so that each mesh is written once."""

    forms: list[tuple[str, _Index, tuple[str, ...], str]]  # Operation, layout, manual axes, phase.
    stacks: tuple[tuple[str, ...], ...]
    scopes: tuple[str, ...]
    rows: tuple[tuple[_Index, _Index, _Index], ...]


def _pack_values(values: Values) -> _Values:
    numbers = {info: n for n, info in enumerate(dict.fromkeys(x.info for x in values.forms))}
    forms = [(x.operation, numbers[x.info], x.manual, x.phase) for x in values.forms]
    layouts = documents.pack_layouts(list(numbers))
    return _Values(layouts.meshes, layouts.infos, forms, values.stacks, values.scopes, values.rows)


def _unpack_values(saved: _Values) -> Values:
    infos = documents.unpack_layouts(saved, may_be_uneven=True)
    forms = []
    for operation, number, manual, phase in saved.forms:
        forms.append(
            Value(operation, documents.numbered(infos, number, "layout"), manual, phase=phase)
        )
    for form, stack, scope in saved.rows:
        documents.numbered(forms, form, "form")
        documents.numbered(saved.stacks, stack, "stack")
        documents.numbered(saved.scopes, scope, "scope")
    return Values(tuple(forms), saved.stacks, saved.scopes, saved.rows)


def _pack_placement(placement: Placement) -> documents.Snapshot:
    return documents.pack_snapshot([(leaf.path, leaf.info, leaf.tied_to) for leaf in placement])


def _unpack_placement(saved: documents.Snapshot) -> Placement:
    return Placement(tuple(Leaf(*leaf) for leaf in documents.unpack_snapshot(saved)))


# The fields that are not saved as they stand: their saved type, and the way there and back.
_PACKED: dict[str, tuple[type, Any, Any]] = {
    "placement": (documents.Snapshot, _pack_placement, _unpack_placement),
    "mesh": (documents.SavedMesh, documents.pack_mesh, documents.unpack_mesh),
    "values": (_Values, _pack_values, _unpack_values),
}


def write(path: str | PathLike[str], run: "DryRun") -> None:
    body = {field.name: getattr(run, field.name) for field in fields(run)}
    for name, (_, pack, _) in _PACKED.items():
        body[name] = pack(body[name])
    documents.write(path, documents.RUN, body)


def _unknown_in_version_1(run: "DryRun") -> dict[str, str]:
    """Version 1 has zero for a figure that could not be read, and says so only in a finding."""
    said = " ".join(x.message for x in (*run.findings, *run.ignored) if x.code == "partly-checked")
    signs = {
        "flops": ("the FLOPs (", "the module as a whole"),
        "touched_bytes": ("the bytes that pass through memory (",),
        "memory": ("the constants (", "no buffer assignment"),
    }
    reason = "It could not be read when the run was made."
    return {total: reason for total, phrases in signs.items() if any(x in said for x in phrases)}


def _with_workload(document: dict[str, Any]) -> dict[str, Any]:
    """An older file has `training`, with a training step's options and totals alone."""
    document = dict(document)
    if training := document.pop("training", None):
        try:
            document["workload"] = msgspec.to_builtins(training_workload(**training))
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"`$.training` does not describe a step: {error!r}") from error
    return document


def read(document: dict[str, Any], kind: type["DryRun"]) -> "DryRun":
    document = _with_workload(document)
    hints = get_type_hints(kind) | {name: saved for name, (saved, _, _) in _PACKED.items()}
    expected = []
    for field in fields(kind):
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required or field.name in document:
            expected.append((field.name, hints[field.name]))
    saved = msgspec.convert(document, msgspec.defstruct("Run", expected))
    _require_understood(document, saved, "$")
    given = msgspec.structs.asdict(saved)
    for name, (_, _, unpack) in _PACKED.items():
        if name in given:
            given[name] = unpack(given[name])
    run = kind(**given)
    return run if "unknown" in given else replace(run, unknown=_unknown_in_version_1(run))


def _require_understood(written: Any, read: Any, path: str) -> None:
    """msgspec passes over a dataclass's unknown fields, and takes numbers of any size."""
    if isinstance(written, int | float):
        documents.require(abs(written) < _LARGEST, f"the number at `{path}` is out of range")
    elif isinstance(written, list):
        for index, (item, read_item) in enumerate(zip(written, read, strict=False)):
            _require_understood(item, read_item, f"{path}[{index}]")
    elif isinstance(written, dict) and not isinstance(read, Mapping | documents.Record):
        known = _field_names(read)
        for name, item in written.items():
            if name not in known:
                raise ValueError(
                    f"it has the field `{path}.{name}`, which this jaxviz does not know. "
                    "Upgrade jaxviz-explorer if a newer one saved it, or else save it again."
                )
            _require_understood(item, getattr(read, name), f"{path}.{name}")


def _field_names(record: Any) -> Collection[str]:
    if isinstance(record, msgspec.Struct):
        return record.__struct_fields__
    return [field.name for field in fields(record)]
