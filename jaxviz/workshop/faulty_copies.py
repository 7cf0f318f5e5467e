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
    """Make a copy function that corrupts one route on purpose.

    Args:
        fault: What arrives: "zeros", "garbage" or "partial".
        source: The device that the corrupted copies leave.
        destination: The device that they reach. All other routes stay intact.

    Returns:
        `copy(array, device)`, to pass to `jv.check_transfers`.

    Example:
        >>> from jaxviz.workshop.faulty_copies import injected
        >>> pair = jax.devices()[:2]
        >>> jv.check_transfers(pair, injected("zeros", *pair), progress=False).ok
        False
    """

    def copy(array: jax.Array, device: Any) -> jax.Array:
        is_hit = array.devices() == {source} and device == destination
        return jax.device_put(FAULTS[fault](np.asarray(array)) if is_hit else array, device)

    return copy


def with_zeroed_replica(values: np.ndarray, devices: Sequence[Any]) -> jax.Array:
    """Build a replicated array whose last replica is wrong on purpose.

    Args:
        values: What every replica should hold.
        devices: The devices to replicate on. The last one gets zeros.

    Returns:
        A JAX array that prints as `values`.

    Example:
        >>> from jaxviz.workshop.faulty_copies import with_zeroed_replica
        >>> array = with_zeroed_replica(np.array([1, 2]), jax.devices()[:2])
        >>> [shard.data.tolist() for shard in array.addressable_shards]
        [[1, 2], [0, 0]]
    """
    copies = [values] * (len(devices) - 1) + [np.zeros_like(values)]
    sharding = NamedSharding(Mesh(np.array(devices), ("replica",)), PartitionSpec())
    shards = jax.device_put(copies, list(devices))
    return jax.make_array_from_single_device_arrays(values.shape, sharding, shards)
