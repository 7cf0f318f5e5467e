"""Place on a mesh whose devices are not in row-major order, on GPUs and on simulated devices."""

import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxviz as jv
from tests.helpers import mesh_of, output_of, put, python
from tests.widgets.driver import Driver

ROOT = Path(__file__).parents[2]


def shards(array):
    return {shard.device: np.asarray(shard.data).tolist() for shard in array.addressable_shards}


def edit_one_weight(devices):
    """The other weight must stay where it is, and the map must have shown what JAX then reports."""
    model = 2 - len(devices) % 2
    mesh = mesh_of({"data": len(devices) // model, "model": model}, devices)
    tree = {name: put((mesh.size,) * 2, "data", "model", mesh=mesh) for name in ("edited", "kept")}
    ui = Driver(tree)
    ui.click_row("edited")
    ui("spec", "None, (data, model)")
    shown = ui.explorer.placement
    ui("view", "Moves")
    assert list(ui.rows) == ["edited"]

    placed = ui.explorer.place()
    wanted = put((mesh.size,) * 2, None, ("data", "model"), mesh=mesh)
    assert shards(placed["edited"]) == shards(wanted)
    assert shards(placed["kept"]) == shards(tree["kept"])
    for path, array in placed.items():
        drawn = {device.id: shown[path].index(device) for device in shown[path].devices}
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(np.asarray(array)[drawn[shard.device.id]], shard.data)
    # jit refuses arguments whose devices are in different orders.
    assert not jax.jit(lambda new, old: (new - old).any())(placed["edited"], tree["kept"])


def edit_on_gpus():
    gpus = jv.setup().accelerators
    if len(gpus) > 1:
        edit_one_weight([*gpus[1::2], *gpus[::2]])
        print("edited")


@pytest.mark.gpu
def test_place_keeps_the_order_of_gpus():
    code = "from tests.gpu.test_device_order import edit_on_gpus; edit_on_gpus()"
    path = os.pathsep.join([str(ROOT), *sys.path])
    if "edited" not in output_of(python(code, JAX_PLATFORMS="", PYTHONPATH=path)):
        pytest.skip("One GPU has only one order.")


@pytest.mark.parametrize("ids", [(4, 5, 6, 7), (0, 1, 2, 3, 6, 7, 4, 5), (2, 0, 1)])
def test_place_keeps_the_order_of_simulated_devices(ids):
    edit_one_weight([jax.devices()[number] for number in ids])
