"""Leaves that are not on the devices where the rest of the tree is."""

from collections.abc import Iterator
from functools import cache

from jaxviz.checks.majority import side_of_weights
from jaxviz.checks.report import Finding
from jaxviz.placement.devices import Device, Roster
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.moments import Owners, is_moment
from jaxviz.placement.records import Placement
from jaxviz.text import listed, ranges

Devices = tuple[Device, ...]
_MOVE = (
    "move it with jax.device_put(leaf, sharding), or create the whole tree in place with "
    "jax.jit(init, out_shardings=...)."
)


def findings(placement: Placement, owners: Owners, explained: set[str]) -> Iterator[Finding]:
    """Uncommitted leaves in `explained` are left out, since another finding covers them."""
    alike = placement.alike
    real = {x: x.holder.devices for x in alike if x.holder and not x.holder.planned}
    if not real:
        return
    # Uncommitted arrays follow committed ones, so as a rule only those can say where home is.
    committed = {info: devices for info, devices in real.items() if info.committed}
    anchors = {} if _is_dragging(committed, real) else committed
    home = side_of_weights(placement, anchors or real)
    is_home = cache(lambda mesh: mesh.devices == home)

    for info, paths in alike.items():
        if info.status == "host" and info.shape and info.item_bits and committed:
            message = f"On the host, so every call copies it to {_named(home)}."
            yield Finding("mixed-devices", "warning", tuple(paths), message, _MOVE)
        elif info not in real or is_home(info.holder):
            continue
        elif info in anchors:
            yield _conflict(tuple(paths), real[info], home)
        elif info.committed:
            message = (
                f"Committed to {_named(real[info])}, while the weights are uncommitted on "
                f"{_named(home)}. Every call copies them over to it."
            )
            yield Finding("mixed-devices", "warning", tuple(paths), message, _MOVE)
        else:
            for path in paths:
                if path not in explained:
                    yield _detour(path, real[info], _is_bookkeeping(info, path, owners), home)


def _is_dragging(committed: dict[LeafInfo, Devices], real: dict[LeafInfo, Devices]) -> bool:
    """Whether vectors and scalars alone are committed, all to one device, beside matrices."""
    places = set(committed.values())
    if len(places) != 1 or len(places.pop()) != 1:
        return False
    matrices = [info for info in real if len(info.shape) > 1]
    return bool(matrices) and not any(info.committed for info in matrices)


def _conflict(paths: tuple[str, ...], devices: Devices, home: Devices) -> Finding:
    if set(devices) == set(home):
        mine, usual = (listed([str(d.id) for d in order], 8) for order in (devices, home))
        message = (
            f"Its mesh has the devices in the order {mine}, and the others' {usual}. "
            "The meshes print alike, but JAX raises 'incompatible devices'."
        )
        fix = "build one mesh, use it everywhere, and jax.device_put these leaves onto it."
        return Finding("device-order", "error", paths, message, fix)
    message = (
        f"Committed to {_named(devices)}, while the rest is on {_named(home)}. "
        "A call that uses both raises 'incompatible devices'."
    )
    return Finding("mixed-devices", "error", paths, message, _MOVE)


def _detour(path: str, devices: Devices, is_bookkeeping: bool, home: Devices) -> Finding:
    where = f"Uncommitted on {_named(devices)}, while the rest is on {_named(home)}."
    if is_bookkeeping:
        message = f"{where} Counters and small factors start there; it costs one extra compile."
        return Finding("mixed-devices", "note", (path,), message, f"none is needed. Or {_MOVE}")
    message = f"{where} Every call copies it, and JAX raises once it is committed there."
    return Finding("mixed-devices", "warning", (path,), message, _MOVE)


def _is_bookkeeping(info: LeafInfo, path: str, owners: Owners) -> bool:
    is_key = info.dtype.startswith("key<") or (info.dtype, info.shape) == ("uint32", (2,))
    if not info.shape or is_key:
        return True
    if path in owners:
        return not is_moment(info, owners[path])
    return info.optimizer and len(info.shape) == 1


def _named(devices: Devices) -> str:
    if len(devices) == 1:
        return str(devices[0])
    return f"{Roster.of(devices)} ({ranges([device.id for device in devices])})"
