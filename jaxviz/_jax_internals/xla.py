"""XLA's compilers and its shardings, below the level of `jax.jit`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxviz._jax_internals import hooks

# For a process of our own that must never use a GPU, yet may load the CUDA plugin as a compiler.
NO_GPU_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
}
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # Linux and WSL.


@cache
def cuda_plugin() -> EntryPoint | None:
    """JAX's CUDA plugin, which holds the CUDA compiler, if it is installed."""
    for plugin in entry_points(group="jax_plugins"):
        if "xla_cuda" in plugin.name:
            return plugin
    return None


def start_backends() -> None:
    """Start JAX if it has not started, without a complaint from a CUDA plugin that has no GPU.

    As JAX starts, the plugin checks the versions of cuBLAS, cuDNN and others. Where it serves as a
    compiler alone they are missing, so it logs a traceback and does not register. JAX's switch for
    that is an environment variable, but child processes inherit it: a job submitted from a login
    node would skip the check on real GPUs. So the check itself is replaced, for this one call, and
    only on a machine with no driver.
    """
    plugin = cuda_plugin()
    with ExitStack() as stack:
        if plugin and not any(Path(file).exists() for file in _DRIVER_FILES):
            # Maps and plans start JAX too. If the plugin changes, they get its log and carry on.
            with suppress(ImportError, AttributeError):
                skipped = hooks.replaced(plugin.load(), "_check_cuda_versions", lambda _: _no_check)
                stack.enter_context(skipped)
        jax.devices()


def _no_check(*args: Any, **kwargs: Any) -> None:
    pass


def absent_gpus(target_config: str, hosts: int, gpus_per_host: int) -> list[Any]:
    """GPUs that can be compiled for and not run on. `target_config` describes one, as a text proto.

    JAX's `topologies` hands its options to the plugin unread, and neither documents these two. The
    topology is slices x hosts x devices.
    """
    from jax.experimental import topologies

    options = {"target_config": target_config, "topology": f"1x{hosts}x{gpus_per_host}"}
    return topologies.get_topology_desc("absent", "cuda", **options).devices


def compile_module(
    module: Any,
    devices: Sequence[Any],
    options: Mapping[str, Any],
    open_inputs: Sequence[bool],
    open_outputs: Sequence[bool],
) -> Any:
    """jaxlib's executable for a StableHLO module. XLA chooses the shardings that are marked open.

    `Lowered.compile` works only in the process that traced the step, and only for devices that are
    there. We compile in a worker, from bytecode, so we call the backend as JAX would. The CPU's
    executable is also loaded, while one for absent GPUs cannot be.
    """
    from jax.extend.backend import get_compile_options
    from jaxlib import xla_client

    client = devices[0].client
    compile_options = get_compile_options(
        num_replicas=1,
        num_partitions=len(devices),
        device_assignment=np.array([[device.id for device in devices]]),
        env_options_overrides=dict(options),
        detailed_logging=False,
        backend=client,
    )
    build = compile_options.executable_build_options
    build.allow_spmd_sharding_propagation_to_parameters = list(open_inputs)
    build.allow_spmd_sharding_propagation_to_output = list(open_outputs)
    compile_with = client.compile_and_load if devices[0].platform == "cpu" else client.compile
    return compile_with(module, xla_client.DeviceList(tuple(devices)), compile_options)


def chosen_shardings(executable: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """The `OpSharding` of each input and of each output of what `compile_module` returned.

    Both are empty for one device. JAX 0.9's CUDA compiler also leaves out those of the outputs.
    """
    return executable.get_parameter_shardings() or (), executable.get_output_shardings() or ()


def memory_analysis(executable: Any) -> Any:
    """What `Compiled.memory_analysis()` would return for it."""
    return executable.get_compiled_memory_stats()


def spec_on_mesh(op_sharding: Any, mesh: Mesh | AbstractMesh) -> PartitionSpec | None:
    """The spec of one of `chosen_shardings`, or None if XLA's tiles have none on this mesh.

    XLA tells a sharding as tiles of device numbers. `jit` turns those into the specs of its results
    with a private function, and we need the very specs that a real call would return.
    """
    from jax._src.sharding_impls import parse_flatten_op_sharding

    try:
        [spec] = parse_flatten_op_sharding(op_sharding, mesh)
    except Exception:  # It refuses with assertions as well as errors.
        return None
    return spec


def any_ffi_handler() -> Any:
    """A foreign function to register under a name that is compiled and never run.

    XLA refuses to compile a custom call that has no handler, and a handler is a C function. It only
    looks the name up, so rather than ship one we borrow the first of jaxlib's LAPACK kernels.
    """
    from jaxlib import lapack

    _name, handler, _api_version = lapack.registrations()["cpu"][0]
    return handler
