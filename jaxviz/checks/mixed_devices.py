"""Leaves that are not on the devices where the rest of the tree is."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

from jaxviz.checks.report import Finding
from jaxviz.placement.devices import Device, Roster
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.moments import Owners, is_moment
from jaxviz.text import listed, ranges

Devices = tuple[Device, ...]
_MOVE = (
    "move it with jax.device_put(leaf, sharding), or create the whole tree in place with "
    "jax.jit(init, out_shardings=...)."
)


def findings(
    alike: dict[LeafInfo, list[str]], owners: Owners, explained: set[str]
) -> Iterator[Finding]:
    """Uncommitted leaves in `explained` are left out, since another finding covers them."""
    real = {x: x.holder.devices for x in alike if x.holder and not x.holder.planned}
    if not real:
        return
    # Uncommitted arrays follow committed ones, so only those can say where home is.
    committed = [info for info in real if info.committed]
    # Optimizer state outnumbers its parameters, but it is the one that should follow.
    voters = [info for info in committed if not info.optimizer] or committed or real
    votes: Counter[Devices] = Counter()
    nbytes: Counter[Devices] = Counter()
    for info in voters:
        votes[real[info]] += len(alike[info])
        nbytes[real[info]] += info.nbytes
    home = max(votes, key=lambda devices: (votes[devices], len(devices), nbytes[devices]))
    is_home = cache(lambda mesh: mesh.devices == home)

    for info, paths in alike.items():
        if info.status == "host" and info.shape and info.item_bits and committed:
            message = f"On the host, so every call copies it to {_named(home)}."
            yield Finding("mixed-devices", "warning", tuple(paths), message, _MOVE)
        elif info not in real or is_home(info.holder):
            continue
        elif info.committed:
            yield _conflict(tuple(paths), real[info], home)
        else:
            for path in paths:
                if path not in explained:
                    yield _detour(path, real[info], _is_bookkeeping(info, path, owners), home)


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
