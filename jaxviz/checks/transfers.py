"""`check_transfers`: do copies between devices arrive intact?"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxviz import limits
from jaxviz.checks.report import Finding, Report
from jaxviz.hardware import machine
from jaxviz.placement.devices import Device, as_device
from jaxviz.text import listed, size

# The bytes of each copy, from a scalar's to a weight's, since a fault can depend on the size.
SIZES = (8, 2**12, 2**18, 2**22)
_FAULTS = {
    "zeros": "arrive as zeros",
    "garbage": "arrive as garbage",
    "partial": "are partial, with only some values right",
    "failed": "raise an error",
}
_ADVICE = (
    "use GPUs of one model (choose them with CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES), "
    "update the driver, and try another IOMMU setting. Until then copy through the host: "
    "jax.device_put(np.asarray(x), device)."
)


class Transfer(NamedTuple):
    """The copies from one device to another.

    Attributes:
        source: The device that sent them.
        destination: The device that received them.
        fault: None, "zeros", "garbage", "partial" or "failed".
        bad_sizes: The sizes, in bytes, that did not arrive intact.
        bytes_per_second: The speed of the largest copy, or None if that failed.
        error: What a failed copy raised.

    Example:
        >>> transfer = jv.check_transfers(jax.devices()[:2], progress=False).transfers[0]
        >>> transfer.source.id, transfer.destination.id, transfer.fault
        (0, 1, None)
    """

    source: Device
    destination: Device
    fault: str | None
    bad_sizes: tuple[int, ...]
    bytes_per_second: float | None
    error: str = ""


@dataclass(frozen=True, repr=False, kw_only=True)
class TransferReport(Report):
    """A `Report` on copies between devices, from `jv.check_transfers`.

    Attributes:
        devices: The devices that were probed.
        transfers: The outcome for each ordered pair.
        custom_copy: Whether a function other than `jax.device_put` made the copies.

    Example:
        >>> len(jv.check_transfers(jax.devices()[:3], progress=False).transfers)
        6
    """

    devices: tuple[Device, ...]
    transfers: tuple[Transfer, ...]
    custom_copy: bool


def check_transfers(
    devices: Sequence[Any] | None = None,
    copy: Callable[[Any, Any], Any] = jax.device_put,
    *,
    progress: bool = True,
) -> TransferReport:
    """Copy random data along every ordered pair of local devices, and compare it bit for bit.

    Args:
        devices: This process's devices to probe. The default is its accelerators. A lone
            accelerator is paired with the CPU, and with none the simulated devices are used.
        copy: Makes each copy, as `copy(array, device)`.
        progress: Whether to show a progress bar.

    Returns:
        A `Report` that also has the `devices`, and their `transfers` pair by pair.

    Example:
        >>> jv.check_transfers(jax.devices()[:2], progress=False).ok
        True
    """
    from tqdm.auto import tqdm  # In a notebook this imports ipywidgets.

    chosen = list(dict.fromkeys(default_devices() if devices is None else np.ravel(devices)))
    if len(chosen) == 0 or not all(map(_is_local, chosen)):
        raise ValueError("devices must be this process's own, as from jax.local_devices().")
    limits.require(len(chosen), limits.PROBED_DEVICES, "devices to probe", "Pass fewer.")
    pairs = list(itertools.permutations(chosen, 2))
    random = np.random.default_rng()  # Unseeded: an earlier probe's leftovers must not pass.
    with machine.under_mesh(None):
        bar = tqdm(pairs, "Probing copies", leave=False, disable=None if progress else True)
        transfers = [_probe(source, destination, copy, random) for source, destination in bar]
    custom = copy is not jax.device_put
    findings = [*_corruption(transfers, custom), *_mixed_hardware(chosen)]
    if not pairs:
        findings.append(_no_pair_finding(chosen[0]))
    return TransferReport(
        findings,
        devices=tuple(map(as_device, chosen)),
        transfers=tuple(transfers),
        custom_copy=custom,
    )


def default_devices() -> list[Any]:
    """Choose the devices between which copies are probed.

    Returns:
        This process's accelerators; or the only one and the CPU; or else the simulated devices.

    Example:
        >>> from jaxviz.workshop.faulty_copies import default_devices
        >>> len(default_devices())
        8
    """
    attached = machine.attached()
    real = list(filter(_is_local, attached.accelerators))
    simulated = list(filter(_is_local, attached.simulated))
    if len(real) == 1:
        return real + simulated[:1]
    return real or simulated


def _no_pair_finding(device: Any) -> Finding:
    message = f"{as_device(device)} is the only device to probe, so no copy was tried."
    fix = "pass two or more devices, or leave devices out."
    if len(default_devices()) < 2:
        fix = (
            "give this process a second device. To add simulated ones, start Python again and "
            "call jv.setup(cpu_devices=8) before anything creates an array."
        )
    return Finding("nothing-checked", "warning", (), message, fix)


def _is_local(device: Any) -> bool:
    return getattr(device, "process_index", None) == jax.process_index()


def _probe(
    source: Any, destination: Any, copy: Callable[[Any, Any], Any], random: np.random.Generator
) -> Transfer:
    faults: dict[int, str] = {}
    speed, error = None, ""
    for nbytes in SIZES:
        sent = random.integers(1, 2**32, nbytes // 4, dtype=np.uint32)
        # device_put may alias the array it is given, so the reference is a separate one.
        array = jax.device_put(sent.copy(), source).block_until_ready()
        try:
            start = time.perf_counter()
            arrived = jax.block_until_ready(copy(array, destination))
            speed = nbytes / (time.perf_counter() - start)
            got = np.asarray(arrived)
        except jax.errors.JaxRuntimeError as raised:
            faults[nbytes], speed, error = "failed", None, str(raised).partition("\n")[0]
            continue
        if not isinstance(arrived, jax.Array) or arrived.devices() != {destination}:
            raise ValueError("copy(array, device) must return a JAX array on that device alone.")
        right = got == sent if got.shape == sent.shape else np.array(False)
        if not right.all():
            wholly_wrong = "garbage" if got.any() else "zeros"
            faults[nbytes] = "partial" if right.any() else wholly_wrong
    fault = faults[max(faults)] if faults else None
    return Transfer(as_device(source), as_device(destination), fault, tuple(faults), speed, error)


def _corruption(transfers: list[Transfer], custom: bool) -> Iterator[Finding]:
    broken = {(t.source, t.destination) for t in transfers if t.fault}
    alike = defaultdict(list)
    for t in transfers:
        if t.fault:
            both_ways = (t.destination, t.source) in broken
            alike[t.fault, t.bad_sizes, both_ways, t.error].append(f"{t.source} → {t.destination}")
    for (fault, sizes, both_ways, error), routes in alike.items():
        when = "every size tried" if sizes == SIZES else ", ".join(map(size, sizes))
        opposite = "fails too" if both_ways else "is intact"
        message = f"Copies {listed(routes, 16)} {_FAULTS[fault]}, at {when}."
        message += f" The opposite direction {opposite}. {error}".rstrip()
        if custom:
            message += " They were made by the given copy function, not by jax.device_put."
        yield Finding("transfer-corrupt", "error", (), message, _ADVICE)


def _mixed_hardware(devices: Sequence[Any]) -> Iterator[Finding]:
    models = defaultdict(list)
    for device in devices:
        if device.platform != "cpu":
            models[device.device_kind].append(str(as_device(device)))
    if len(models) > 1:
        named = "; ".join(f"{model}: {listed(names, 8)}" for model, names in models.items())
        message = f"JAX does not support mixing accelerator models in one process. Here: {named}."
        fix = "show the process one model, with CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES."
        yield Finding("mixed-hardware", "warning", (), message, fix)
