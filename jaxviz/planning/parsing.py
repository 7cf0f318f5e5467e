"""Specs, meshes, shapes and rules, from the forms that people give them in. Nothing is executed.

The `parse_` functions read typed text. The `as_` functions take any argument that `Plan` accepts.
"""

import ast
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxviz import limits
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import Entries, Entry, entry_of, partitions

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[‘“][^’”]*[’”]"""
_SPEC_TOKEN = re.compile(rf"""{_QUOTED}|[^\s,()\[\]'"][^\s,()\[\]]*|\S""")
_SPEC_CALL = re.compile(r"\A(?:\w+\.)*(?:P|PS|PartitionSpec)\s*(?=[(\[])", re.IGNORECASE)
_AXIS = re.compile(rf"""\s*({_QUOTED}|[^\s,;=:'"]+)\s*[=:]\s*(-?\d+)(?:\s*[,;]|\s+[x×*]\s|\s|\Z)""")
_BRACKETED = re.compile(r"(?:\w*Mesh|dict)?\s*[(\[{](.*)[)\]}]", re.DOTALL)
# The names of axes that are given by their sizes alone.
_DEFAULT_AXES = ("data", "model", "fsdp", "expert", "stage", "sequence", "replica", "extra")

Rule = tuple[str, Entries]
AXIS_TYPES = ("Auto", "Explicit")


class Rules(tuple[Rule, ...]):
    """Rules that have been validated, so that a copy of a plan need not read them again."""


def parse_spec(text: str) -> Entries:
    """Read `P('data', None)`, `data, None`, `(data, model), None` and the like."""
    source: list[str] = []
    body, is_call = _SPEC_CALL.subn("", _cleaned(text))
    # A call copied from a dict brings its comma along.
    for token in _SPEC_TOKEN.findall(body.rstrip(",") if is_call else body):
        is_name = token not in ",()[]"
        if is_name and source and source[-1] not in ",([":
            raise _bad_spec(text, f"a comma is missing before {token}")
        if token in "'\"":
            raise _bad_spec(text, "a quote is not closed")
        if is_name:
            token = "None" if token.lower() in ("none", "null") else repr(_unquoted(token))
        source.append(token)
    # Brackets around everything are the spec's own; any others group axes.
    depths = list(accumulate((token in "([") - (token in ")]") for token in source))
    if len(source) > 1 and all(depths[:-1]) and source[0] + source[-1] in ("()", "[]"):
        source = source[1:-1]
    unpaired = _bad_spec(text, "its brackets or commas do not pair up")
    if any(depth < 0 for depth in depths):
        raise unpaired
    try:
        entries = ast.literal_eval(f"[{''.join(source)}]")
    except (SyntaxError, ValueError) as error:
        raise unpaired from error
    return tuple(map(_as_entry, entries))


def parse_mesh(text: str, names: Sequence[str] = ()) -> dict[str, int]:
    """Read `data=4, model=2`, or `4x2`, which takes its axis names from `names`."""
    body = _unbracketed(text)
    if not re.search("[=:]", body):
        sizes = parse_sizes(text, "a mesh, such as 4x2 or data=4, model=2")
        require_few_axes(len(sizes))
        return dict(zip([*names, *spare_names(names)], sizes, strict=False))
    mesh: dict[str, int] = {}
    position = 0
    while position < len(body):
        axis = _AXIS.match(body, position)
        if axis is None:
            raise ValueError(
                f"Cannot read {body[position:].strip()!r} as an axis and its size. "
                "Write data=4, model=2, with no separators inside a number."
            )
        if (name := _unquoted(axis[1])) in mesh:
            raise ValueError(f"Axis {name!r} appears twice. Give each axis its own name.")
        mesh[name], position = int(axis[2]), axis.end()
    return mesh


def parse_sizes(text: str, expected: str) -> tuple[int, ...]:
    """Read `4x2`, `4 × 2`, `(4, 2)` or `4 2`."""
    body = _unbracketed(text).rstrip(", ")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text.strip()):
        raise ValueError(
            f"{body} could be one number or several. "
            f"Write {body.replace(',', '')} or {body.replace(',', 'x')}."
        )
    parts = re.split(r"\s*[xX×*,]\s*|\s+", body)
    if not all(re.fullmatch(r"0|[1-9]\d*", part) for part in parts):
        raise ValueError(f"Cannot read {text.strip()!r} as {expected}.")
    return tuple(map(int, parts))


def parse_count(text: str) -> int:
    """Read `16384`, `16,384` or `16 384`."""
    digits = _cleaned(text)
    if not re.fullmatch(r"[1-9]\d*|[1-9]\d{0,2}([,_\s]\d{3})+", digits):
        raise ValueError(f"Cannot read {digits!r} as a count. Type a whole number from 1.")
    return int(re.sub(r"\D", "", digits))


def parse_name(text: str) -> str:
    """An axis name or a pattern, without the spaces and quotes it was pasted with."""
    name = _cleaned(text)
    return _unquoted(name) if re.fullmatch(_QUOTED, name) else name


def format_mesh(mesh: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name if name.isidentifier() else repr(name)}={size}" for name, size in mesh)


def spare_names(taken: Iterable[str]) -> list[str]:
    used = set(taken)
    numbered = (f"axis{n + 1}" for n in range(len(_DEFAULT_AXES), limits.MESH_AXES))
    return [name for name in (*_DEFAULT_AXES, *numbered) if name not in used]


def require_few_axes(number: int) -> None:
    limits.require(number, limits.MESH_AXES, "mesh axes", "Merge or remove some.")


def _cleaned(text: str) -> str:
    limits.require(len(text), limits.TYPED_CHARACTERS, "characters", "Shorten it.")
    return text.strip()


def _unbracketed(text: str) -> str:
    body = _cleaned(text)
    if printed := re.fullmatch(r"OrderedDict\((\{.*\})\)", body, re.DOTALL):  # mesh.shape
        body = printed[1]
    return bracketed[1].strip() if (bracketed := _BRACKETED.fullmatch(body)) else body


def _unquoted(token: str) -> str:
    if token[0] in "‘“":
        return token[1:-1]
    if token[0] not in "'\"":
        return token
    try:
        return ast.literal_eval(token)
    except SyntaxError as error:
        raise ValueError(f"Cannot read {token}: {error.msg}. Double any backslash.") from error


def _bad_spec(text: str, cause: str) -> ValueError:
    return ValueError(
        f"Cannot read {text.strip()!r} as a spec: {cause}. Write P('data', None) or data, None."
    )


def as_mesh(mesh: Any, axis_types: Any = None) -> DeviceMesh:
    if isinstance(mesh, DeviceMesh):
        if axis_types is None:
            return mesh
        mesh = mesh.sizes
    elif isinstance(mesh, Mesh | AbstractMesh):
        axis_types = mesh.axis_types if axis_types is None else axis_types
        mesh = mesh.shape
    elif isinstance(mesh, str):
        mesh = parse_mesh(mesh)
    if not isinstance(mesh, Mapping) or not mesh:
        raise ValueError(
            f"A mesh needs at least one named axis, and {mesh!r} has none. "
            "Write mesh={'data': 4, 'model': 2}."
        )
    require_few_axes(len(mesh))
    for name, size in mesh.items():
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"{name!r} cannot name a mesh axis. Use a word such as 'data'.")
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"Axis {name!r} has size {size!r}. Use a whole number from 1.")
    names = tuple(mesh)
    return DeviceMesh(
        names, tuple(map(operator.index, mesh.values())), _as_axis_types(axis_types, names)
    )


def as_rules(rules: Any) -> Rules:
    if isinstance(rules, Rules):
        return rules
    pairs = _as_pairs(rules, "rules={'kernel': P(None, 'model')}")
    limits.require(len(pairs), limits.RULES, "rules", "Cover repeated layers with a *.")
    specs: dict[str, Entries] = {}
    for text, spec in pairs:
        if not (pattern := text.strip()):
            raise ValueError("A rule's pattern is empty. Write a glob such as attn/*/kernel.")
        if pattern in specs:
            raise ValueError(f"There is already a rule for {pattern!r}. Edit that one instead.")
        specs[pattern] = _as_spec(spec)
    return Rules(specs.items())


def as_logical_axes(logical_axes: Any) -> tuple[tuple[str, Entry], ...]:
    pairs = _as_pairs(logical_axes, "logical_axes={'embed': 'model'}")
    return tuple((name, _as_entry(axes)) for name, axes in pairs)


def _as_spec(spec: Any) -> Entries:
    if isinstance(spec, str):
        return parse_spec(spec)
    if isinstance(spec, PartitionSpec) and (spec.unreduced or spec.reduced):
        raise ValueError(
            f"A plan places whole values, so {spec} cannot be a rule. Keep only its axes."
        )
    if spec is not None and not isinstance(spec, PartitionSpec | tuple | list):
        raise ValueError(f"{spec!r} is not a spec. Write P('data', None).")
    return () if spec is None else tuple(map(_as_entry, partitions(spec)))


def _as_entry(entry: object) -> Entry:
    if entry is None or isinstance(entry, str):
        return entry
    if isinstance(entry, tuple | list) and all(isinstance(axis, str) for axis in entry):
        return entry_of(entry)
    raise ValueError(
        f"{entry!r} cannot stand for a dimension in a plan. "
        "Use None, a mesh axis's name, or a tuple of names."
    )


def _as_pairs(given: Any, example: str) -> list[tuple[str, Any]]:
    if given is None:
        return []
    items = given.items() if isinstance(given, Mapping) else given
    pairs = list(items) if isinstance(items, Iterable) else [items]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"{pair!r} is not a name and its value. Write {example}.")
    return pairs


class UnstatedTypes(tuple[str, ...]):
    """The axis types of a mesh that was given none. They are Auto, unless a step has its own."""


def _as_axis_types(given: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    if given is None:
        return UnstatedTypes(["Auto"] * len(names))
    if isinstance(given, Mapping):
        if strays := [name for name in given if name not in names]:
            raise ValueError(f"axis_types names {strays[0]!r}, but the mesh has only {names}.")
        given = [given.get(name, "Auto") for name in names]
    elif not isinstance(given, tuple | list):
        given = [given] * len(names)
    if len(given) != len(names):
        raise ValueError(f"axis_types has {len(given)} entries. Give one for each of {names}.")
    types = tuple(str(getattr(kind, "name", kind)).strip().capitalize() for kind in given)
    for kind in types:
        if kind not in AXIS_TYPES:
            raise ValueError(f"{kind!r} is not an axis type for a plan. Use Auto or Explicit.")
    return types
