"""The figures of the devices that this process has."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import psutil

from jaxviz.hardware import cuda_plugin
from jaxviz.hardware.catalog import CATALOG, Entry

_READ = "read from this machine"


def read() -> Entry:
    cuda_plugin.allow_no_gpu()
    local = jax.local_devices()
    platform, kind = local[0].platform, local[0].device_kind
    if platform == "cpu":
        return _simulated(len(local))
    figures: dict[str, Any] = {}
    sources = dict.fromkeys(("link", "network"), "no preset describes this device")
    for name, known in CATALOG.items():
        if re.search(known.device_kind, kind):
            figures = dict(known.figures)
            sources = dict.fromkeys(known.sources, f"assumed from the {name} preset, not measured")
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in local]
    if all(limits):
        figures.update(memory_bytes=min(limits), memory_fraction=1.0)
        sources["memory"] = "the most that JAX may allocate here"
    elif not figures:
        raise ValueError(
            f"The attached {kind} does not report its memory, and no preset describes it. "
            f"Describe it yourself, as in jv.Hardware({kind!r}, memory_bytes=48e9)."
        )
    # Other processes may have devices on this host, and other hosts in this slice.
    neighbours = [x for x in jax.devices() if _island(x) == _island(local[0])]
    figures.update(name=f"attached {kind}", platform="tpu" if platform == "tpu" else "gpu")
    if platform == "tpu":
        figures.update(devices_per_host=len(local), slice_shape=_slice_shape(neighbours))
        sources["host"] = _READ
    else:
        figures["devices_per_host"], sources["host"] = _gpus_per_host(local, neighbours, figures)
    return Entry(figures, sources, kind)


def _simulated(number: int) -> Entry:
    figures = {
        "name": "simulated CPU device",
        "memory_bytes": psutil.virtual_memory().total // number,
        "devices_per_host": number,
        "platform": "cpu",
    }
    sources = {"memory": "a share of the host's", "host": _READ}
    return Entry(figures, sources | dict.fromkeys(("link", "network"), "no hardware"), "cpu")


def _island(device: Any) -> int | None:
    """A TPU's slice, or the host of a GPU in a job of several processes."""
    return getattr(device, "slice_index", None)


def _gpus_per_host(
    local: Sequence[Any], neighbours: Sequence[Any], figures: dict[str, Any]
) -> tuple[int, str]:
    if _island(local[0]) is not None:
        return len(neighbours), _READ
    if len(local) > 1 or len(neighbours) <= 1:
        return len(local), _READ
    usual = min(len(neighbours), figures.get("devices_per_host", 8))
    return usual, "assumed, since each process has one GPU and JAX does not name its host"


def _slice_shape(chips: Sequence[Any]) -> tuple[int, ...] | None:
    """Where a chip has several devices, they count as neighbours along its shortest side."""
    places = Counter(tuple(chip.coords) for chip in chips if hasattr(chip, "coords"))
    if not places:
        return None
    sides = (np.ptp(list(places), axis=0) + 1).tolist()
    sides[sides.index(min(sides))] *= max(places.values())
    return tuple(sides)
