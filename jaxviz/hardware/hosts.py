"""Which host and slice each device of a mesh is in, and which mesh axes therefore leave one."""

import numpy as np

from jaxviz.hardware import torus
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh
from jaxviz.text import count, shape_text


def hosts_of(mesh: DeviceMesh, hardware: Hardware | None) -> np.ndarray:
    """Each device's host, in the mesh's shape. Planned GPUs fill hosts in row-major order."""
    if not hardware or not mesh.planned:
        return mesh.roster.hosts.reshape(mesh.axis_sizes)
    if not hardware.torus:
        return (np.arange(mesh.size) // hardware.devices_per_host).reshape(mesh.axis_sizes)
    # A TPU host has a flat block of neighbours, such as 2x2.
    seats = torus.seats(mesh.sizes, hardware.torus, hardware.slice_shape)
    block = (*torus.most_even(hardware.devices_per_host, 2), 1)[: len(seats.shape)]
    blocks = np.column_stack([seats.slices, seats.coordinates // block])
    return np.unique(blocks, axis=0, return_inverse=True)[1].reshape(mesh.axis_sizes)


def crossing(mesh: DeviceMesh, hosts: np.ndarray, unit: str = "host") -> str:
    """Which axes cross hosts and which stay inside one, in words."""
    split = [(i, name) for i, name in enumerate(mesh.axis_names) if mesh.axis_sizes[i] > 1]
    leaving = [name for i, name in split if np.diff(hosts, axis=i).any()]
    staying = [name for _, name in split if name not in leaving]
    if not leaving:
        return f"All on one {unit}."
    inside = f" Inside a {unit}: {', '.join(map(repr, staying))}." if staying else ""
    return f"Crossing {unit}s: {', '.join(map(repr, leaving))}.{inside}"


def slices_text(mesh: DeviceMesh, hardware: Hardware) -> str:
    """The slices that a mesh takes. Empty without a torus."""
    if not hardware.torus:
        return ""
    seats = torus.seats(mesh.sizes, hardware.torus, hardware.slice_shape)
    rings = sum(hardware.torus.wraps(seats.shape))
    wrapping = f"wraparound on {count(rings, 'side')}" if rings else "no wraparound"
    text = f"{count(seats.slice_count, 'slice')} of {shape_text(seats.shape)} chips, {wrapping}."
    if seats.slice_count > 1:
        text += f" {crossing(mesh, seats.slices.reshape(mesh.axis_sizes), 'slice')}"
    return text


def describe(mesh: DeviceMesh, hardware: Hardware) -> str:
    taken = slices_text(mesh, hardware)
    if not taken:
        hosts = hosts_of(mesh, hardware)
        taken = f"{count(int(hosts.max()) + 1, 'host')}. {crossing(mesh, hosts)}"
    return f"{mesh.size:,} × {hardware.name} would take {taken}"
