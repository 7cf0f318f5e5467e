"""The top-level functions that join a reader to a figure or a widget."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

from jax.sharding import AbstractMesh, Mesh

from jaxviz.compiler.step import Step
from jaxviz.figures import hooks
from jaxviz.figures.device_map import draw_device_map
from jaxviz.figures.diff import draw_diff
from jaxviz.figures.layout import draw_layout
from jaxviz.figures.mesh_map import draw_mesh_map
from jaxviz.figures.theme import Figure
from jaxviz.hardware.accelerators import HardwareLike, as_hardware
from jaxviz.models import examples
from jaxviz.placement.reader import inspect, read_mesh
from jaxviz.planning.plan import Plan
from jaxviz.planning.recovery import main_mesh
from jaxviz.text import count

if TYPE_CHECKING:
    from jaxviz.widgets.explorer import Explorer

hooks.register()


def device_map(
    tree: Any, *, fold: bool = True, fold_devices: bool = True, filter: str | None = None
) -> Figure:
    """Leaves by devices, with shape, spec, bytes and a total for each device.

    `fold=False` gives every leaf a row, and `fold_devices=False` every device a column.
    `filter` is a glob: only the leaves that it matches, or that lie under a match, are drawn.
    """
    if not isinstance(filter, str | None):
        raise TypeError(f"filter takes one glob, such as 'attn/*', not {filter!r}.")
    drawing, _ = draw_device_map(inspect(tree), fold=fold, fold_columns=fold_devices, only=filter)
    return Figure(drawing)


def layout(
    array_or_leaf: Any, *, view: Literal["tiles", "devices"] = "tiles", max_tiles: int = 32
) -> Figure:
    """Which devices hold which tile of one array, or with `view="devices"` a panel a device.

    At most `max_tiles` are drawn along each side.
    """
    leaves = inspect(array_or_leaf).leaves
    if len(leaves) != 1:
        raise ValueError(
            f"layout draws one array, and this has {count(len(leaves), 'leaf')}. "
            "Pick one with jv.layout(jv.inspect(tree)[path]), or use jv.device_map(tree)."
        )
    return Figure(draw_layout(leaves[0], view=view, most=max_tiles))


def mesh_map(mesh_or_plan: Any, *, hardware: HardwareLike = None) -> Figure:
    """The device grid of a mesh, a plan or a placed tree, with its axes, types and hosts.

    `hardware` gives planned devices their hosts.
    """
    if isinstance(mesh_or_plan, Plan):
        return Figure(draw_mesh_map(mesh_or_plan.device_mesh, as_hardware(hardware)))
    is_mesh = isinstance(mesh_or_plan, Mesh | AbstractMesh)
    mesh = read_mesh(mesh_or_plan) if is_mesh else main_mesh(inspect(mesh_or_plan))
    if mesh is None:
        raise ValueError(
            "There is no mesh here to draw. Pass a jax.sharding.Mesh, a tree that is on one, "
            "or a plan such as jv.Plan({'data': 4, 'model': 2})."
        )
    return Figure(draw_mesh_map(mesh, as_hardware(hardware)))


def diff(before: Any, after: Any) -> Figure:
    """What moved between two trees or placements. Leaves are matched by path."""
    return Figure(draw_diff(inspect(before), inspect(after))[0])


def explore(
    tree: Any = None,
    plan: Plan | None = None,
    *,
    hardware: HardwareLike = None,
    step: Callable[..., Any] | None = None,
    out_specs: Any = None,
    donate_argnums: int | Iterable[int] = (),
    compiler: str | None = None,
) -> "Explorer":
    """Open the explorer on a tree, on one array or shape, or with no tree on example models.

    With `step`, `tree` holds its arguments as for `jv.sweep`, and Dry run compiles it.
    """
    # A training job need not import IPython.
    from jaxviz.widgets.explorer import Explorer
    from jaxviz.widgets.forecast import Forecast

    prepared = None
    if step is not None:
        prepared = Step.taking(step, tree, out_specs=out_specs, donate_argnums=donate_argnums)
        tree = prepared.arguments
    forecast = Forecast(hardware, prepared, compiler)
    if tree is not None:
        return Explorer(tree, plan, forecast)
    first = examples.example(examples.NAMES[0])
    return Explorer(first, plan, forecast, examples.NAMES, examples.example)
