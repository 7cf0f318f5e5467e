"""Leaves that are not on the devices where the rest of the tree is."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

from jaxviz._text import listed, ranges
from jaxviz.checks.optimizer import Owners, is_moment
from jaxviz.checks.report import Finding
from jaxviz.placement.devices import Device, DeviceMesh, Roster
from jaxviz.placement.layouts import Layout

Devices = tuple[Device, ...]
_MOVE = (
    "move it with jax.device_put(leaf, sharding), or create the whole tree in place with "
    "jax.jit(init, out_shardings=...)."
)


def findings(
    alike: dict[Layout, list[str]], owners: Owners, explained: set[str]
) -> Iterator[Finding]:
    """`explained` holds the paths whose harmless-to-JAX detour another finding covers."""
    real = {x: paths for x, paths in alike.items() if x.holder and not x.holder.planned}
    if not real:
        return
    # Uncommitted arrays follow committed ones, so only those can say where home is.
    committed = [layout for layout in real if layout.committed]
    # Optimizer state outnumbers its parameters, but it is the one that should follow.
    voters = [layout for layout in committed if not layout.optimizer] or committed or real
    votes: Counter[Devices] = Counter()
    nbytes: Counter[Devices] = Counter()
    for layout in voters:
        votes[_devices(layout.holder)] += len(real[layout])
        nbytes[_devices(layout.holder)] += layout.nbytes
    home = max(votes, key=lambda devices: (votes[devices], len(devices), nbytes[devices]))
    is_home = cache(lambda mesh: _devices(mesh) == home)

    for layout, paths in alike.items():
        if layout.status == "host" and layout.shape and layout.item_bits and committed:
            message = f"On the host, so every call copies it to {_named(home)}."
            yield Finding("mixed-devices", "warning", tuple(paths), message, _MOVE)
        elif layout in real and not is_home(layout.holder):
            if layout.committed:
                yield _conflict(tuple(paths), _devices(layout.holder), home)
            else:
                for path in paths:
                    if path not in explained:
                        yield _detour(path, layout, _is_bookkeeping(layout, path, owners), home)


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


def _detour(path: str, layout: Layout, is_bookkeeping: bool, home: Devices) -> Finding:
    where = (
        f"Uncommitted on {_named(_devices(layout.holder))}, while the rest is on {_named(home)}."
    )
    if is_bookkeeping:
        message = f"{where} Counters and small factors start there; it costs one extra compile."
        return Finding("mixed-devices", "note", (path,), message, f"none is needed. Or {_MOVE}")
    message = f"{where} Every call copies it, and JAX raises once it is committed there."
    return Finding("mixed-devices", "warning", (path,), message, _MOVE)


def _is_bookkeeping(layout: Layout, path: str, owners: Owners) -> bool:
    is_key = layout.dtype.startswith("key<") or (layout.dtype, layout.shape) == ("uint32", (2,))
    if not layout.shape or is_key:
        return True
    if path in owners:
        return not is_moment(layout, owners[path])
    return layout.optimizer and len(layout.shape) == 1


def _devices(mesh: DeviceMesh | None) -> Devices:
    return mesh.devices if mesh else ()


def _named(devices: Devices) -> str:
    if len(devices) == 1:
        return str(devices[0])
    return f"{Roster.of(devices)} ({ranges([device.id for device in devices])})"
