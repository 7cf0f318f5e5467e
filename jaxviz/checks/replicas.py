"""`check_replicas`: do the devices that should hold the same values really do so?

Under `jit`, the sharding says which those are. Under `pmap`, the copies lie along a leading axis.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Set
from itertools import chain, compress
from typing import Any

import jax
import numpy as np
from jax.dtypes import issubdtype, prng_key
from jax.experimental.multihost_utils import process_allgather

from jaxviz.checks import report
from jaxviz.checks.report import Finding, Report, merged
from jaxviz.hardware import machine
from jaxviz.placement import pmap, trees
from jaxviz.placement.devices import as_device
from jaxviz.placement.reader import inspect, read_items
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.roles import PARAMETER
from jaxviz.text import listed

_Checksums = dict[Any, bytes]  # By device.
_CHECKSUM_BYTES = 8
_PSUM_FIX = (
    "under shard_map(check_vma=False), look for a missing psum or jax.lax.pmean(grads, axis_name). "
    "Or look for processes that supplied different data. If there is neither, run "
    "jv.check_transfers()."
)
_PROCESSES_FIX = (
    "only different processes disagree. Give them all the same values: use one seed, or pass the "
    "data through multihost_utils.broadcast_one_to_all. If they began alike, look for a missing "
    "psum over the axis that crosses processes."
)
_PMEAN_FIX = (
    "average the gradients before the update, with jax.lax.pmean(grads, axis_name); a psum of the "
    "loss does not do that. Start from one state, as flax.jax_utils.replicate(state) does. If each "
    "device is meant to have its own, as in an ensemble, use report.ignoring('replicas-differ')."
)
# Unnamed slices are taken for copies if they share this much of their variance, and if chance would
# explain that only beyond so many standard deviations. Both are chosen.
_SHARED_VARIANCE, _SIGMAS = 0.5, 3
_MOST_SAMPLED = 64  # Indices along each dimension, when slices are compared for likeness.


def check_replicas(tree: Any, *, across_processes: bool = False) -> Report:
    """Compare the replicas of every array, by a checksum of all their bits.

    Args:
        tree: Any tree of real arrays. Each replicated shard is copied to the host. The state of a
            `pmap` program is compared along its leading axis.
        across_processes: Also compare with the replicas that other processes hold. Every process
            must then make this call, or those that do will wait.

    Returns:
        A `Report` that names the devices whose copies differ.

    Example:
        >>> jv.check_replicas(jv.Plan({"data": 8}).place({"w": np.ones(4)})).ok
        True
    """
    require_values(tree, "check_replicas")
    placement, arrays = inspect(tree), _arrays(tree)
    stacked, unknown = _pmap_state(placement, arrays)
    findings = replica_findings(arrays, across_processes, stacked)
    findings += report.coverage_findings(placement)
    if across_processes and jax.process_count() > 1:
        findings += _pmap_across_processes(placement.pmap_replicas, arrays)
    if unknown:
        message = (
            "Each device has its own slice, and nothing says that those are copies, so it was "
            "taken for a batch or a sharded weight."
        )
        fix = (
            "if it is pmap state, say so with a name and a counter for each device: "
            "jv.check_replicas({'params': tree, 'step': flax.jax_utils.replicate(0)})."
        )
        findings.append(Finding("partly-checked", "note", unknown, message, fix))
    if any(leaf.status != "not-array" for leaf in placement):
        findings += _uncompared(placement, arrays, bool(stacked or unknown), across_processes)
    return Report(findings)


def require_values(tree: Any, caller: str) -> None:
    """Raise ValueError unless every array of the tree has values to read."""
    items, _ = trees.flatten(tree)
    for item, leaf in zip(items, read_items(items), strict=True):
        if leaf.info.abstract or isinstance(item.value, Leaf):
            raise ValueError(f"{caller} reads values, and this is abstract. Pass real arrays.")
        if leaf.status == "deleted":
            raise ValueError(f"{leaf.path} was donated or deleted. Give {caller} a live array.")


def on_host(value: Any) -> np.ndarray:
    """The value as NumPy has it; a PRNG key as its data."""
    is_key = isinstance(value, jax.Array) and issubdtype(value.dtype, prng_key)
    with machine.under_mesh(None):  # A single shard does not lie on the caller's mesh.
        return np.asarray(jax.random.key_data(value) if is_key else value)


def replica_findings(
    tree: Any, across_processes: bool = False, stacked: Set[str] = frozenset()
) -> list[Finding]:
    """`stacked` are the paths whose leading axis holds a copy for each device."""
    arrays = _arrays(tree)
    groups = {path: _replica_groups(array) for path, array in arrays.items()}
    for path in stacked:
        groups[path] = [sorted(arrays[path].sharding.device_set, key=as_device)]
    checksums = {path: _own_checksums(array) for path, array in arrays.items() if groups[path]}
    if across_processes and jax.process_count() > 1:
        shared = {path: arrays[path] for path in checksums if len(_by_process(arrays[path])) > 1}
        checksums |= _exchanged(shared, checksums)
    findings: list[Finding] = []
    for path, known in checksums.items():
        findings += _disagreements(path, groups[path], known, path in stacked)
    return merged(findings)


def _pmap_state(
    placement: Placement, arrays: dict[str, jax.Array]
) -> tuple[set[str], tuple[str, ...]]:
    """The paths that hold a copy for each device, and those for which that stays open.

    Where names do not tell, as for a bare array, the values may.
    """
    stacked, roles = set(placement.pmap_replicas), placement.roles
    if any(
        x.path in stacked and role == PARAMETER for x, role in zip(placement, roles, strict=True)
    ):
        return stacked, ()
    meshes = {
        info.holder for info in placement.alike if info.shape and not pmap.has_device_axis(info)
    }
    candidates = []
    for leaf, role in zip(placement, roles, strict=True):
        # On a mesh that has arrays of other layouts too, this one fits the devices by chance.
        is_stacked = pmap.has_device_axis(leaf.info) and leaf.info.holder not in meshes
        if is_stacked and pmap.may_be_weight(leaf.path, leaf.info, role):
            candidates.append(leaf.path)
    # Processes must agree on what they exchange, so values decide only for a process's own arrays.
    local = [path for path in candidates if arrays[path].is_fully_addressable]
    stacked.update(
        path for path in local if path not in stacked and _look_like_copies(arrays[path])
    )
    return stacked, tuple(path for path in candidates if path not in stacked)


def _look_like_copies(array: jax.Array) -> bool:
    """Whether the slices have one pattern in common, as weights that began alike keep for long.

    The examples of a batch may resemble each other too, but no more across devices than on one. So
    this is an analysis of variance: across devices, against along each other dimension.
    """
    corner = (slice(_MOST_SAMPLED),) * (array.ndim - 1)
    slices = [on_host(x.data).reshape(array.shape[1:])[corner] for x in array.addressable_shards]
    if all(one.tobytes() == slices[0].tobytes() for one in slices):
        return len(set(_own_checksums(array).values())) == 1
    values = np.stack(slices).astype(np.float64).squeeze()
    if values.ndim < 2 or not np.isfinite(values).all():
        return False
    across = values.var(axis=0, ddof=1).mean()
    along = min(values.var(axis=axis, ddof=1).mean() for axis in range(1, values.ndim))
    if not 0 < across < (1 - _SHARED_VARIANCE) * along:
        return False
    devices, elements = len(values), values[0].size
    f_ratio = 1 + devices * (along - across) / across
    # Fisher's z: by chance, half the logarithm of F is about normal, with this deviation.
    deviation = math.sqrt((1 / (elements - 1) + 1 / (elements * (devices - 1))) / 2)
    return bool(math.log(f_ratio) / 2 > _SIGMAS * deviation)


def _pmap_across_processes(paths: Set[str], arrays: dict[str, jax.Array]) -> Iterator[Finding]:
    """`pmap` gives each process arrays of its own devices alone, so compare their first copies."""
    own = {path: arrays[path] for path in sorted(paths) if arrays[path].is_fully_addressable}
    _require_same_everywhere(own)
    if not own:
        return
    firsts = [_checksum(on_host(x.addressable_shards[0].data).tobytes()) for x in own.values()]
    tables = [np.frombuffer(table, np.uint64) for table in _from_every_process(b"".join(firsts))]
    differs = (np.array(tables) != tables[0]).any(axis=0)
    if differs.any():
        message = "Each process holds its own copies of this pmap state, and theirs differ."
        found = tuple(compress(own, differs))
        yield Finding("replicas-differ", "error", found, message, _PROCESSES_FIX)


def _uncompared(
    placement: Placement, arrays: dict[str, jax.Array], has_stacked: bool, across_processes: bool
) -> Iterator[Finding]:
    if not arrays:
        message = "No array is on a device, so nothing was checked."
        fix = "pass the arrays as the step gets them, after jax.device_put."
        yield Finding("nothing-checked", "warning", (), message, fix)
    elif not has_stacked and not any(map(_replica_groups, arrays.values())):
        message = "No shard is on more than one device, so there were no replicas to compare."
        yield Finding("partly-checked", "note", (), message, "none is needed.")
    if jax.process_count() == 1:
        return
    local = [path for path, array in arrays.items() if len(_by_process(array)) == 1]
    state = tuple(path for path in local if path in placement.pmap_replicas)
    own = tuple(path for path in local if path not in placement.pmap_replicas)
    if state and not across_processes:
        yield _unseen_finding(state)
    if own and across_processes:
        message = "It belongs to one process, so it was not compared with the others'."
        fix = "if it should be alike everywhere, replicate it on a mesh of all devices."
        yield Finding("partly-checked", "note", own, message, fix)


def _arrays(tree: Any) -> dict[str, jax.Array]:
    items, _ = trees.flatten(tree)
    with machine.under_mesh(None):  # A Ref shows its shards only once it is read.
        values = {x.path: x.value[...] if isinstance(x.value, jax.Ref) else x.value for x in items}
    return {path: value for path, value in values.items() if isinstance(value, jax.Array)}


def _replica_groups(array: jax.Array) -> list[list[Any]]:
    """For each shard that several devices hold, those devices, in any process."""
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        return []  # Its shards are partial sums, which are meant to differ.
    holders = defaultdict(list)
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        holders[str(index)].append(device)
    return [devices for devices in holders.values() if len(devices) > 1]


def _checksum(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_CHECKSUM_BYTES).digest()


def _own_checksums(array: jax.Array) -> _Checksums:
    shards = array.addressable_shards
    return {shard.device: _checksum(on_host(shard.data).tobytes()) for shard in shards}


def _exchanged(arrays: dict[str, jax.Array], own: dict[str, _Checksums]) -> dict[str, _Checksums]:
    """Every device's checksum of each array, from all-gathers that all processes join."""
    _require_same_everywhere(arrays)
    if not arrays:
        return {}
    # A process's table has a row for each array, and in it a slot for each of its devices.
    held = {path: _by_process(array) for path, array in arrays.items()}
    slots = max(len(devices) for by_process in held.values() for devices in by_process.values())
    table = bytearray()
    for path, by_process in held.items():
        row = b"".join(own[path][device] for device in by_process.get(jax.process_index(), ()))
        table += row.ljust(slots * _CHECKSUM_BYTES)
    tables = _from_every_process(bytes(table))
    checksums: defaultdict[str, _Checksums] = defaultdict(dict)
    for number, (path, by_process) in enumerate(held.items()):
        for process, devices in by_process.items():
            for slot, device in enumerate(devices):
                start = (number * slots + slot) * _CHECKSUM_BYTES
                checksums[path][device] = tables[process][start : start + _CHECKSUM_BYTES]
    return checksums


def _require_same_everywhere(arrays: dict[str, jax.Array]) -> None:
    """Tables of different sizes would hang or abort a gather, so compare their contents first."""
    contents = [(path, array.shape, str(array.dtype)) for path, array in arrays.items()]
    fingerprints = _from_every_process(_checksum(repr(contents).encode()))
    if strangers := [str(n) for n, other in enumerate(fingerprints) if other != fingerprints[0]]:
        raise ValueError(
            f"The arrays given to check_replicas in process {listed(strangers, 8)} differ from "
            "those in process 0 in their paths, shapes or types. Pass the same tree everywhere."
        )


def _by_process(array: jax.Array) -> dict[int, list[Any]]:
    devices = defaultdict(list)
    holders: set[Any] = array.sharding.device_set
    for device in sorted(holders, key=as_device):
        devices[device.process_index].append(device)
    return devices


def _from_every_process(data: bytes) -> list[bytes]:
    """Each process's data, in order. JAX gathers in the order of devices, which may differ."""
    tagged = np.r_[jax.process_index(), np.frombuffer(data, np.uint32)].astype(np.uint32)
    with machine.under_mesh(None):
        rows = process_allgather(tagged)
    return [row[1:].tobytes() for row in sorted(rows, key=lambda row: row[0])]


def _disagreements(
    path: str, groups: list[list[Any]], checksums: _Checksums, is_stacked: bool
) -> Iterator[Finding]:
    outvoted: list[Any] = []
    undecided: list[str] = []
    splits_a_process = has_unseen = False
    for devices in groups:
        by_checksum = defaultdict(list)
        for device in devices:
            if device in checksums:
                by_checksum[checksums[device]].append(device)
            else:
                has_unseen = True
        if len(by_checksum) < 2:
            continue
        members = [{device.process_index for device in alike} for alike in by_checksum.values()]
        splits_a_process |= sum(map(len, members)) > len(set().union(*members))
        largest, *others = sorted(by_checksum.values(), key=len, reverse=True)
        if len(largest) > len(others[0]):
            outvoted += chain(*others)
        elif len(largest) == 1 and len(others) > 1:
            undecided.append(f"{_devices_text([*largest, *chain(*others)])} all differ")
        else:
            undecided.append(" against ".join(map(_devices_text, list(by_checksum.values())[:8])))
    message = ""
    if outvoted:
        message += f"The copy on {_devices_text(outvoted)} differs from most replicas. "
    if undecided:
        message += f"Replicas disagree, with no majority: {'; '.join(undecided[:4])}. "
    if message and is_stacked:
        message += "These are pmap's copies along the leading axis. Taking x[0] hides this."
        yield Finding("replicas-differ", "error", (path,), message, _PMEAN_FIX)
    elif message:
        message += "Printing the array reads one replica, and hides this."
        fix = _PSUM_FIX if splits_a_process else _PROCESSES_FIX
        yield Finding("replicas-differ", "error", (path,), message, fix)
    if has_unseen:
        yield _unseen_finding((path,))


def _unseen_finding(paths: tuple[str, ...]) -> Finding:
    message = "Other processes hold replicas, and those were not compared."
    fix = "call jv.check_replicas(tree, across_processes=True) in every process."
    return Finding("partly-checked", "note", paths, message, fix)


def _devices_text(devices: list[Any]) -> str:
    names = listed([str(as_device(device)) for device in devices], 8)
    if jax.process_count() == 1:
        return names
    processes = sorted({device.process_index for device in devices})
    return f"{names} (process {listed(list(map(str, processes)), 8)})"
