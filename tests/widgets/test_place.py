"""Place gives what the screen showed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.planning.parsing import parse_spec
from tests.helpers import mesh_of, put, struct
from tests.widgets.driver import Driver


def test_nnx_accepts_a_model_whose_axes_were_renamed():
    init = nnx.with_partitioning(nnx.initializers.ones, ("data", "model"))
    with jax.set_mesh(mesh_of()):
        model = nnx.Linear(8, 4, kernel_init=init, rngs=nnx.Rngs(0))
    ui = Driver(model)
    ui("mesh", "dp=4, tp=2")
    placed = ui.explorer.place()
    with jax.set_mesh(placed.kernel[...].sharding.mesh):
        optimizer = nnx.Optimizer(placed, optax.adam(0.1), wrt=nnx.Param)
    assert jv.inspect(optimizer)["opt_state/0/mu/kernel"].spec == P("dp", "tp")
    assert jv.check((placed, optimizer)).ok


def tree_on(*ids):
    mesh = mesh_of({"data": 2, "model": 2}, [jax.devices()[number] for number in ids])
    return {"a": put((4, 4), "data", "model", mesh=mesh), "b": put((4, 2), "data", mesh=mesh)}


@pytest.mark.parametrize(
    ("mesh", "ids"), [("4x1", [7, 5, 6, 4]), ("2x1", [7, 5]), ("4x2", [*range(8)])]
)
def test_another_mesh_takes_the_trees_own_devices_if_they_suffice(mesh, ids):
    ui = Driver(tree_on(7, 5, 6, 4))
    ui("mesh", mesh)
    assert [device.id for device in ui.explorer.placement["a"].devices] == ids
    assert [device.id for device in ui.explorer.place()["a"].sharding.mesh.devices.flat] == ids


def test_after_undo_the_map_shows_the_spec_in_the_field():
    ui = Driver(tree_on(0, 1, 2, 3))
    ui.click_row("a")
    for spec in ("model, None", "None, data"):
        ui("spec", spec)
        ui("place")
    for action, spec in [("undo", P("model")), ("undo", P("data", "model")), ("redo", P("model"))]:
        ui(action)
        assert ui.explorer.placement["a"].spec == spec
        assert ui.explorer.placement["a"].spec == parse_spec(ui.all("spec")[0].value)
    ui("redo")
    assert ui.all("view")[0].value == "Now"
    assert ui.explorer.placement == jv.inspect(ui.explorer.result)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.arange(32, dtype="int8").reshape(8, 4),
        lambda: put((8, 4), None, "model", mesh=mesh_of(kind=AxisType.Explicit), dtype="int8"),
    ],
)
def test_your_own_array_keeps_its_values_or_a_notice_says_not(make):
    ui = Driver(make(), jv.Plan("2"))
    ui("shape", "4 x 4")
    assert "holds int8 zeros instead" in ui.text("message")
    assert ui.explorer.place().dtype == jnp.int8
    for shape in [(2, 16), (8, 4)]:
        ui("shape", str(shape))
        assert "zeros" not in ui.text("message")
        wanted = np.arange(32, dtype="int8").reshape(shape)
        np.testing.assert_array_equal(ui.explorer.place(), wanted, strict=True)


@pytest.mark.parametrize("given", [(8, 4), struct(8, 4, dtype="bfloat16")])
def test_an_array_without_values_takes_another_shape_without_a_notice(given):
    ui = Driver(given)
    dtype = ui.explorer.placement["array"].dtype
    ui("shape", "4 x 4")
    assert ui.text("message").startswith("A preview")
    [leaf] = ui.explorer.placement
    assert (leaf.shape, leaf.dtype) == ((4, 4), dtype)
