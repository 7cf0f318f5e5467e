"""Parsing the text of an HLO sharding with jaxlib's `HloSharding`, which JAX does not export.

XLA writes a sharding as a tile assignment, `{devices=[2,4]<=[8]}`, or in newer versions over a
named mesh, `{mesh['a'=2,'b'=4], [{'a'}, {'b'}]}`. `HloSharding` reads both, but it checks with
C++ assertions: a text that contradicts itself aborts the process. What XLA has just printed is
safe. A dump may be corrupt, so `require_consistent` first parses its shardings in a child process.
"""

import os
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np


class Coordinates(NamedTuple):
    """Each device's shard number along each dimension, and among the manual and unreduced ones."""

    dimensions: list[np.ndarray]
    manual: np.ndarray
    unreduced: np.ndarray


def coordinates(text: str, devices: int) -> Coordinates:
    """Read one array's sharding. An empty text is replicated, and a bad one a `ValueError`."""
    same, own = np.zeros(devices, int), np.arange(devices)
    sharding = _parse(text or "{replicated}")
    if sharding.is_manual():
        return Coordinates([], own, same)
    if sharding.is_unreduced():
        return Coordinates([], same, own)
    if sharding.is_replicated() or sharding.is_maximal():
        return Coordinates([], same, same)
    if not sharding.is_tiled() or sharding.num_devices() != devices:
        raise ValueError(f"it does not cover {devices} devices")

    tile_of_device = np.argsort(sharding.tile_assignment_devices())
    dimensions = list(np.unravel_index(tile_of_device, sharding.tile_assignment_dimensions()))
    if sharding.replicate_on_last_tile_dim():
        return Coordinates(dimensions[:-1], same, same)
    # The last dimensions of the tile assignment are not the array's, but one for each subgroup.
    subgroups = {kind.name: dimensions.pop() for kind in reversed(sharding.subgroup_types())}
    return Coordinates(dimensions, subgroups.get("MANUAL", same), subgroups.get("UNREDUCED", same))


def _parse(text: str) -> Any:
    from jaxlib.xla_client import HloSharding

    if text.startswith("{{"):
        raise ValueError("it is a tuple's")
    try:
        sharding = HloSharding.from_string(text)
    except (RuntimeError, MemoryError) as error:
        raise ValueError("this jaxlib cannot parse it; upgrade JAX if a newer wrote it") from error
    # Asking a named sharding for its tiles aborts. JAX 0.9.0 has no such shardings to convert.
    if hasattr(HloSharding, "v3_to_v2_sharding"):
        return HloSharding.v3_to_v2_sharding(sharding)
    return sharding


@lru_cache(maxsize=16)
def require_consistent(texts: frozenset[str], devices: int) -> None:
    """Raise a `ValueError` if `coordinates` would abort the process on one of these texts."""
    # As a script, this file imports jaxlib alone, and so starts much faster than jaxviz would.
    child = subprocess.run(
        [sys.executable, "-P", __file__, str(devices)],
        input="\n".join(texts).encode(),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=False,
    )
    if child.returncode:
        raise ValueError("one of its shardings is malformed")


if __name__ == "__main__":
    for line in sys.stdin.buffer.read().decode().split("\n"):
        with suppress(ValueError):
            coordinates(line, int(sys.argv[1]))
