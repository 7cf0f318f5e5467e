"""What one device of a plan holds, by role, and whether that fits."""

import math
from collections import Counter

from jaxviz.checks.report import Finding, Severity
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement import folding
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import ROLES
from jaxviz.text import count, size

# NCCL, cuBLAS and the CUDA context allocate outside JAX's share. NVIDIA's recipes stop about here.
_HIGHEST_USUAL_FRACTION = 0.95
_HEADROOM = 0.02  # The allocator cannot pack its share to the last byte.


def by_role(preview: Placement) -> dict[str, int]:
    """Bytes on each device of a placement that lies on one mesh."""
    totals = dict.fromkeys(ROLES, 0)
    for leaf, role in zip(preview, preview.roles, strict=True):
        totals[role] += leaf.info.device_bytes
    return totals


def state_findings(preview: Placement, hardware: Hardware | None) -> list[Finding]:
    if hardware is None or (held := sum(preview.bytes_per_mesh.values())) <= hardware.memory_bytes:
        return []
    infos = [leaf.info for leaf in preview.leaves]
    groups = folding.fold(preview.paths, infos)
    largest = max(groups, key=lambda group: len(group) * infos[group[0]].device_bytes)
    whole = preview.whole_bytes
    fewest = -(-whole // hardware.memory_bytes)
    if fewest > len(preview.roster):
        fix = f"use more devices: split evenly, {size(whole)} takes {count(fewest, 'device')}."
    else:
        idle = Counter[str]()
        for info in infos:
            idle.update(dict.fromkeys(info.replica_axes, info.device_bytes))
        axis = max(idle, key=idle.__getitem__, default="another axis")
        fix = f"shard the largest leaves over {axis!r} too; the 'fsdp' preset does so."
    paths = tuple(preview.paths[index] for index in largest)
    what = f"The arrays alone take {size(held)} a device, before any activation"
    return [over_memory(what, hardware, fix, paths=paths)]


def fraction_findings(what: str, nbytes: int, hardware: Hardware | None) -> list[Finding]:
    """`what` takes `nbytes`, which the device holds but JAX's share of it may not."""
    if hardware is None or not hardware.usable_bytes < nbytes <= hardware.memory_bytes:
        return []
    needed, share = nbytes / hardware.memory_bytes, hardware.usable_bytes / hardware.memory_bytes
    message = (
        f"{what} {size(nbytes)} a device, {needed:.0%} of one {hardware.name}. JAX takes only "
        f"{share:.0%}, {size(hardware.usable_bytes)}, so as it stands this runs out of memory."
    )
    wanted = max(needed, min(needed + _HEADROOM, _HIGHEST_USUAL_FRACTION))
    fraction = math.ceil(round(100 * wanted, 6)) / 100
    fix = f"set XLA_PYTHON_CLIENT_MEM_FRACTION={fraction:.2f} before JAX starts."
    if fraction > _HIGHEST_USUAL_FRACTION:
        fix += " That leaves little for CUDA's own libraries, so it is safer to save some memory."
    return [Finding("memory-fraction", "warning", (), message, fix)]


def over_memory(
    what: str,
    hardware: Hardware,
    fix: str,
    severity: Severity = "error",
    paths: tuple[str, ...] = (),
) -> Finding:
    message = f"{what}; one {hardware.name} has {hardware.capacity}."
    return Finding("over-memory", severity, paths, message, fix)
