"""Notebook 03: injected faults. They imitate the reported symptom on healthy devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxviz.checks.transfers import default_devices

__all__ = ["FAULTS", "default_devices", "injected", "with_zeroed_replica"]

FAULTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "zeros": np.zeros_like,
    "garbage": np.invert,
    "partial": lambda values: np.where(np.arange(values.size) < values.size // 2, values, 0),
}


def injected(fault: str, source: Any, destination: Any) -> Callable[[Any, Any], Any]:
    """A copy function that spoils what goes from `source` to `destination`, and nothing else."""

    def copy(array: jax.Array, device: Any) -> jax.Array:
        is_hit = array.devices() == {source} and device == destination
        return jax.device_put(FAULTS[fault](np.asarray(array)) if is_hit else array, device)

    return copy


def with_zeroed_replica(values: np.ndarray, devices: Sequence[Any]) -> jax.Array:
    """`values` replicated on `devices`, but with zeros on the last of them."""
    copies = [values] * (len(devices) - 1) + [np.zeros_like(values)]
    sharding = NamedSharding(Mesh(np.array(devices), ("replica",)), PartitionSpec())
    shards = [jax.device_put(*pair) for pair in zip(copies, devices, strict=True)]
    return jax.make_array_from_single_device_arrays(values.shape, sharding, shards)
