"""What exported code must know beside the plan: the kind of tree, and how the step is called.

These are plain records, so that a saved design gives the same code without its tree or its step.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import jax
import msgspec
from msgspec.structs import replace

from jaxviz import limits
from jaxviz.placement import documents, trees
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.specs import Entries, Entry
from jaxviz.planning import assignment, rules
from jaxviz.planning.assignment import RuleSet

# How paths are read. JAX's own keys give them as they are ("plain"), for a tree that is one array
# ("lone"), or with the key of a Flax box taken off ("boxed"). "any" takes the whole general walk.
Walk = Literal["plain", "lone", "boxed", "any"]
Form = Literal["whole", "tuple", "leaves"]
Setting = bool | int | float | str | None


class Argument(documents.Record):
    """`types` has its dtypes in words, and `on_host` its paths that lie in host memory."""

    name: str
    types: str = ""
    static: bool = False
    donated: bool = False
    has_settings: bool = False  # Leaves that are no arrays, as in an Equinox model.
    on_host: tuple[str, ...] = ()


class Result(documents.Record):
    """A part of a step's result: placed like an `argument`, by a `spec`, or as XLA sees fit."""

    argument: str | None = None
    spec: Entries | None = None
    on_host: bool = False
    leaves: Annotated[int, msgspec.Meta(ge=0, le=limits.LEAVES)] = 1


class JitCall(documents.Record):
    """The `jit` that a dry run compiles.

    Attributes:
        form: Whether `results` stand for the "whole" result, for the items of a "tuple", or for
            runs of its "leaves".
        in_place: Whether the step updates nnx objects and does not return them.
        is_jitted: Whether the step comes with a `jit` of its own, which this one replaces.
    """

    arguments: tuple[Argument, ...]
    results: tuple[Result, ...]
    form: Form
    in_place: bool = False
    is_jitted: bool = False
    compiler_options: dict[str, Setting] = msgspec.field(default_factory=dict)


class Contract(documents.Record):
    """The default is for any tree, and no step.

    Attributes:
        has_settings: Whether the tree has leaves that are no arrays.
        parts: The keys of a tree that is a dict of a few named parts.
        own_rules: They go before the plan's, and give the specs that annotations or the step gave.
        implied_axes: The logical axes that a built-in step derives for a plan that has none.
        job, model, options: Those of a built-in step.
    """

    walk: Walk = "any"
    has_settings: bool = False
    parts: tuple[str, ...] = ()
    own_rules: tuple[tuple[str, Entries], ...] = ()
    implied_axes: tuple[tuple[str, Entry], ...] = ()
    job: str = ""
    model: str = ""
    options: dict[str, Setting] = msgspec.field(default_factory=dict)
    call: JitCall | None = None


def for_tree(plan: RuleSet, tree: Any, placement: Placement | None = None) -> Contract:
    """`placement` is the tree with the specs that its step gives it, as annotations."""
    as_given = inspect(tree)
    walk = _simplest_walk(tree, as_given)
    # Only the general walk reads annotations. For the others, they become rules.
    as_walked = as_given if walk == "any" else _without_annotations(as_given)
    return Contract(
        walk=walk,
        has_settings=not all(info.placeable for info in as_given.alike),
        parts=tuple(tree) if _has_named_parts(tree) else (),
        own_rules=_own_rules(plan, placement or as_given, as_walked),
    )


def _has_named_parts(tree: Any) -> bool:
    most = 8  # So that the call fits a line.
    return type(tree) is dict and len(tree) <= most and all(type(key) is str for key in tree)


def _simplest_walk(tree: Any, placement: Placement) -> Walk:
    """The first that finds this tree's leaves, under the paths that the plan knows them by."""
    too_deep = []

    def is_leaf(keys: tuple, _: Any) -> bool:  # nnx objects may refer to each other.
        if len(keys) > limits.DEPTH:
            too_deep.append(keys)
        return bool(too_deep)

    found, _ = jax.tree.flatten_with_path(tree, is_leaf, is_leaf_takes_path=True)
    if too_deep or any(isinstance(value, Placement | Leaf) for _, value in found):
        return "any"
    plain = [jax.tree_util.keystr(keys, simple=True, separator="/") for keys, _ in found]
    walks: dict[Walk, list[str]] = {
        "plain": plain,
        "lone": [path or trees.LONE_LEAF for path in plain],
        "boxed": [path.removesuffix("/value") for path in plain],
    }
    has_settings = not all(info.placeable for info in placement.alike)
    expected = sorted((leaf.path, leaf.info.placeable) for leaf in placement)
    is_array = [not has_settings or hasattr(value, "shape") for _, value in found]
    for walk, paths in walks.items():
        if sorted(zip(paths, is_array, strict=True)) == expected:
            return walk
    return "any"


def _without_annotations(placement: Placement) -> Placement:
    if all(info.annotation is None for info in placement.alike):
        return placement
    bare = {info: replace(info, annotation=None) for info in placement.alike}
    return Placement(tuple(Leaf(leaf.path, bare[leaf.info]) for leaf in placement))


def _own_rules(
    plan: RuleSet, placement: Placement, as_walked: Placement
) -> tuple[tuple[str, Entries], ...]:
    """The rules that, before the plan's, give `as_walked` the specs that `placement` gets."""
    if all(info.annotation is None for info in placement.alike):
        return ()
    wanted = assignment.specs_by_leaf(plan, placement)
    every = rules.with_specs(plan, as_walked, wanted, kept=plan.patterns).rule_list
    length = next(n for n in range(len(every) + 1) if joined(every[:n], plan) == list(every))
    return tuple(every[:length])


def joined(own_rules: Sequence[tuple[str, Entries]], plan: RuleSet) -> list[tuple[str, Entries]]:
    """`own_rules`, and then those of the plan's that have another glob."""
    own = dict(own_rules)
    return [*own_rules, *(rule for rule in plan.rule_list if rule[0] not in own)]
