"""The parts of a plan, validated and turned into plain tuples from whatever form they came in."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxviz import limits
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import Entries, Entry, partitions
from jaxviz.planning import parsing

Rule = tuple[str, Entries]
AXIS_TYPES = ("Auto", "Explicit")


class Rules(tuple[Rule, ...]):
    """Rules that have been validated, so that a copy of a plan need not read them again."""


def as_mesh(mesh: Any, axis_types: Any = None) -> DeviceMesh:
    if isinstance(mesh, DeviceMesh):
        if axis_types is None:
            return mesh
        mesh = mesh.sizes
    elif isinstance(mesh, Mesh | AbstractMesh):
        axis_types = mesh.axis_types if axis_types is None else axis_types
        mesh = mesh.shape
    elif isinstance(mesh, str):
        mesh = parsing.parse_mesh(mesh)
    if not isinstance(mesh, Mapping) or not mesh:
        raise ValueError(
            f"A mesh needs at least one named axis, and {mesh!r} has none. "
            "Write mesh={'data': 4, 'model': 2}."
        )
    parsing.require_few_axes(len(mesh))
    for name, size in mesh.items():
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"{name!r} cannot name a mesh axis. Use a word such as 'data'.")
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"Axis {name!r} has size {size!r}. Use a whole number from 1.")
    names = tuple(mesh)
    return DeviceMesh(names, tuple(map(operator.index, mesh.values())), _types(axis_types, names))


def as_rules(rules: Any) -> Rules:
    if isinstance(rules, Rules):
        return rules
    pairs = _pairs(rules, "rules={'kernel': P(None, 'model')}")
    limits.require(len(pairs), limits.RULES, "rules", "Cover repeated layers with a *.")
    specs: dict[str, Entries] = {}
    for text, spec in pairs:
        if not (pattern := text.strip()):
            raise ValueError("A rule's pattern is empty. Write a glob such as attn/*/kernel.")
        if pattern in specs:
            raise ValueError(f"There is already a rule for {pattern!r}. Edit that one instead.")
        specs[pattern] = as_spec(spec)
    return Rules(specs.items())


def as_logical_axes(logical_axes: Any) -> tuple[tuple[str, Entry], ...]:
    pairs = _pairs(logical_axes, "logical_axes={'embed': 'model'}")
    return tuple((name, parsing.as_entry(axes)) for name, axes in pairs)


def as_spec(spec: Any) -> Entries:
    if isinstance(spec, str):
        return parsing.parse_spec(spec)
    if isinstance(spec, PartitionSpec) and (spec.unreduced or spec.reduced):
        raise ValueError(
            f"A plan places whole values, so {spec} cannot be a rule. Keep only its axes."
        )
    if spec is not None and not isinstance(spec, PartitionSpec | tuple | list):
        raise ValueError(f"{spec!r} is not a spec. Write P('data', None).")
    return () if spec is None else tuple(map(parsing.as_entry, partitions(spec)))


def _pairs(given: Any, example: str) -> list[tuple[str, Any]]:
    if given is None:
        return []
    items = given.items() if isinstance(given, Mapping) else given
    pairs = list(items) if isinstance(items, Iterable) else [items]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"{pair!r} is not a name and its value. Write {example}.")
    return pairs


def _types(given: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        if strays := [name for name in given if name not in names]:
            raise ValueError(f"axis_types names {strays[0]!r}, but the mesh has only {names}.")
        given = [given.get(name, "Auto") for name in names]
    elif not isinstance(given, tuple | list):
        given = ["Auto" if given is None else given] * len(names)
    if len(given) != len(names):
        raise ValueError(f"axis_types has {len(given)} entries. Give one for each of {names}.")
    types = tuple(str(getattr(kind, "name", kind)).strip().capitalize() for kind in given)
    for kind in types:
        if kind not in AXIS_TYPES:
            raise ValueError(f"{kind!r} is not an axis type for a plan. Use Auto or Explicit.")
    return types
