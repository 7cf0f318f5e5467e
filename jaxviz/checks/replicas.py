"""`check_replicas`: do the devices that should hold the same values really do so?"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import jax

from jaxviz.checks.report import Finding, Report, merged
from jaxviz.checks.values import on_host, require_values
from jaxviz.placement import trees
from jaxviz.placement.devices import as_device
from jaxviz.text import listed

_FIX = (
    "look for a missing psum under shard_map(check_vma=False), or for processes that supplied "
    "different data. If there is neither, run jv.check_transfers()."
)


def check_replicas(tree: Any) -> Report:
    """Compare the replicas of every array, bit for bit.

    Args:
        tree: Any tree of real arrays. Each replicated shard is copied to the host.

    Returns:
        A `Report` that names the devices whose copies differ.

    Example:
        >>> jv.check_replicas(jv.Plan({"data": 8}).place({"w": np.ones(4)})).ok
        True
    """
    require_values(tree, "check_replicas")
    items, _ = trees.flatten(tree)
    arrays = {item.path: item.value for item in items if isinstance(item.value, jax.Array)}
    return Report(merged(f for path, array in arrays.items() for f in _findings(path, array)))


def _findings(path: str, array: jax.Array) -> Iterator[Finding]:
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        return  # Its shards are partial sums, which are meant to differ.
    if not array.is_fully_addressable:
        message = "It spans processes, and only this process's replicas were compared."
        yield Finding("partly-checked", "note", (path,), message, "run the check on every process.")
    by_index = defaultdict(list)
    for shard in array.addressable_shards:
        by_index[str(shard.index)].append(shard)
    outvoted: list[str] = []
    undecided: list[str] = []
    for shards in by_index.values():
        camps = defaultdict(list)
        for shard in shards if len(shards) > 1 else ():
            digest = hashlib.blake2b(on_host(shard.data).tobytes()).digest()
            camps[digest].append(str(as_device(shard.device)))
        if len(camps) > 1:
            largest, *others = sorted(camps.values(), key=len, reverse=True)
            if len(largest) > len(others[0]):
                outvoted += chain(*others)
            else:
                undecided.append(" against ".join(listed(camp, 8) for camp in camps.values()))
    message = ""
    if outvoted:
        message += f"The copy on {listed(outvoted, 16)} differs from most replicas. "
    if undecided:
        message += f"Replicas disagree, with no majority: {'; '.join(undecided[:4])}. "
    if message:
        message += "Printing the array reads one replica, and hides this."
        yield Finding("replicas-differ", "error", (path,), message, _FIX)
