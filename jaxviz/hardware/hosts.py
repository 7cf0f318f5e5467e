"""Which host each device of a mesh is in, and which mesh axes therefore leave a host."""

import numpy as np

from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh
from jaxviz.text import count


def hosts_of(mesh: DeviceMesh, hardware: Hardware | None) -> np.ndarray:
    """Each device's host, in the mesh's shape. Planned devices fill hosts in row-major order."""
    hosts = mesh.roster.hosts
    if hardware and mesh.planned:
        hosts = np.arange(mesh.size) // hardware.devices_per_host
    return hosts.reshape(mesh.axis_sizes)


def crossing(mesh: DeviceMesh, hosts: np.ndarray) -> str:
    """Which axes cross hosts and which stay inside one, in words."""
    split = [(i, name) for i, name in enumerate(mesh.axis_names) if mesh.axis_sizes[i] > 1]
    leaving = [name for i, name in split if np.diff(hosts, axis=i).any()]
    staying = [name for _, name in split if name not in leaving]
    if not leaving:
        return "All on one host."
    inside = f" Inside a host: {', '.join(map(repr, staying))}." if staying else ""
    return f"Crossing hosts: {', '.join(map(repr, leaving))}.{inside}"


def describe(mesh: DeviceMesh, hardware: Hardware) -> str:
    hosts = hosts_of(mesh, hardware)
    number = count(int(hosts.max()) + 1, "host")
    return f"{mesh.size:,} × {hardware.name} would take {number}. {crossing(mesh, hosts)}"
