"""Leaves whose mesh cannot be combined with the others', although the devices agree."""

from collections.abc import Iterator

from jaxviz.checks.majority import side_of_weights
from jaxviz.checks.report import Finding
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Placement

_FIX = (
    "build one mesh, and jax.device_put(leaf, NamedSharding(mesh, spec)) these leaves onto it; "
    "restore a checkpoint to targets on that mesh."
)


def findings(placement: Placement, elsewhere: set[str]) -> Iterator[Finding]:
    """Auto meshes mix freely, but one with an Explicit axis mixes only with its like.

    Paths in `elsewhere` are on other devices, which another finding covers.
    """
    meshes = {}
    for info, paths in placement.alike.items():
        # A leaf with a note has a sharding without a mesh, whose axes the reader made up.
        is_named = info.spec is not None and not info.note
        if (mesh := info.holder) and mesh.axis_names and is_named and paths[0] not in elsewhere:
            meshes[info] = DeviceMesh(mesh.axis_names, mesh.axis_sizes, mesh.axis_types)
    if not any("Explicit" in mesh.axis_types for mesh in meshes.values()):
        return
    usual = side_of_weights(placement, meshes)
    for info, mesh in meshes.items():
        if mesh == usual or "Explicit" not in mesh.axis_types + usual.axis_types:
            continue
        message = (
            f"Its mesh is {mesh}, while the rest is on {usual}. Once an axis is Explicit, an "
            "operation that uses both raises, and so does one under jax.set_mesh of the other."
        )
        fix = _FIX
        if set(mesh.axis_types) != set(usual.axis_types):
            fix += " By default, jax.make_mesh gives Explicit axes and Mesh gives Auto ones."
        yield Finding("axis-types", "error", tuple(placement.alike[info]), message, fix)
