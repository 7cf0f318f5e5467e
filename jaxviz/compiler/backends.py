"""The CPU and CUDA compilers, as the worker process calls them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.interpreters import mlir
from jaxlib import lapack, xla_client

from jaxviz.compiler import dump, halves

CPU, CUDA = "cpu", "cuda"
OPAQUE = "jaxviz_stand_in"
_GPUS_PER_HOST = 8
_NO_SUCH_KERNEL = re.compile(r"No (?:FFI handler registered|registered implementation) for .*")
_TYPED_FFI = 4
_CPU_OPTIONS = {
    "xla_backend_optimization_level": 0,  # The machine code is never run.
    # This pass aborts on a bf16 psum in a shard_map that is manual over only some axes.
    "xla_disable_hlo_passes": "all-reduce-promotion",
}


@dataclass(frozen=True, repr=False)
class Job:
    """A lowered program, and all else that compiling it takes.

    Attributes:
        module: StableHLO bytecode.
        open_inputs: For each input, whether the compiler chooses its sharding.
        open_outputs: The same for each output.
        kernels: The names of the foreign functions that it calls.
        offloads: Whether it moves values to host memory.
        config: The user's values for those of JAX's options that the compiler reads.
        options: Its `compiler_options`.
    """

    module: bytes
    compiler: str
    devices: int
    open_inputs: Sequence[bool]
    open_outputs: Sequence[bool]
    kernels: frozenset[str]
    offloads: bool
    config: Mapping[str, Any]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What a compile gives besides its files. `inputs` and `outputs` are XLA's shardings."""

    target: str
    totals: dump.Totals
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    unknown_kernels: Sequence[str]
    is_disguised: bool = False  # Whether its texts have float16 in place of bfloat16.


def compile_job(job: Job, folder: str) -> Outcome:
    """Compile, and leave XLA's texts in `folder`. Unknown foreign functions get a stand-in."""
    devices = devices_for(job.compiler, job.devices)
    _register_opaque(job.compiler)
    unknown = job.kernels & {"tpu_custom_call"}
    while True:
        try:
            module, disguise = _module(job, unknown)
            executable = _compile(job, module, devices, folder, disguise)
        except jax.errors.JaxRuntimeError as error:
            complaint = _NO_SUCH_KERNEL.search(str(error))
            missing = job.kernels.intersection(complaint[0].split() if complaint else ())
            if missing <= unknown:
                raise
            unknown |= missing
            for file in Path(folder).glob("*.txt"):
                file.unlink()
        else:
            totals = dump.Totals.of(executable.get_compiled_memory_stats())
            inputs = executable.get_parameter_shardings() or ()
            outputs = executable.get_output_shardings() or ()
            target = devices[0].device_kind
            return Outcome(target, totals, inputs, outputs, sorted(unknown), disguise is not None)


def custom_calls(module: Any) -> list[Any]:
    found = []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            found.append(operation)
        return mlir.ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _module(job: Job, unknown: frozenset[str]) -> tuple[Any, halves.Disguise | None]:
    ir = mlir.ir
    with mlir.make_ir_context():
        module = ir.Module.parse(job.module)
        for call in custom_calls(module) if unknown else ():
            if call.attributes["call_target_name"].value in unknown:
                call.attributes["call_target_name"] = ir.StringAttr.get(OPAQUE)
                call.attributes["api_version"] = mlir.i32_attr(_TYPED_FFI)
                call.attributes["backend_config"] = ir.DictAttr.get({})
                if "mhlo.backend_config" in call.attributes:
                    del call.attributes["mhlo.backend_config"]
        return module, halves.disguised(module) if job.compiler == CPU else None


def _compile(
    job: Job, module: Any, devices: Sequence[Any], folder: str, disguise: halves.Disguise | None
) -> Any:
    extra: dict[str, Any] = dict(_CPU_OPTIONS) if job.compiler == CPU else {}
    if disguise:
        module, passes = disguise.module, [extra["xla_disable_hlo_passes"], *disguise.passes]
        extra |= {"xla_disable_hlo_passes": ",".join(passes), **disguise.options}
    options = get_compile_options(
        num_replicas=1,
        num_partitions=job.devices,
        device_assignment=np.array([[device.id for device in devices]]),
        env_options_overrides={**job.options, **extra, **dump.options(folder)},
        detailed_logging=False,
        backend=devices[0].client,
    )
    build = options.executable_build_options
    build.allow_spmd_sharding_propagation_to_parameters = list(job.open_inputs)
    build.allow_spmd_sharding_propagation_to_output = list(job.open_outputs)
    client = devices[0].client
    compile_with = client.compile_and_load if job.compiler == CPU else client.compile
    return compile_with(module, xla_client.DeviceList(tuple(devices)), options)


def devices_for(compiler: str, number: int) -> list[Any]:
    """Devices to compile for. Nothing can be run on them."""
    if compiler == CUDA:
        return _absent_h100s(math.ceil(number / _GPUS_PER_HOST))[:number]
    # XLA partitions a step for one device listed many times just as for many devices.
    return jax.local_devices(backend=CPU)[:1] * number


@lru_cache(maxsize=4)
def _absent_h100s(hosts: int) -> list[Any]:
    target = Path(__file__).with_name("h100.txtpb").read_text(encoding="utf-8")
    options = {"target_config": target, "topology": f"1x{hosts}x{_GPUS_PER_HOST}"}
    return topologies.get_topology_desc("h100", CUDA, **options).devices


@cache
def _register_opaque(compiler: str) -> None:
    """A compile only looks a foreign function up, so any other can answer to its name."""
    _, handler, _ = lapack.registrations()[CPU][0]
    jax.ffi.register_ffi_target(OPAQUE, handler, platform={CPU: "cpu", CUDA: "CUDA"}[compiler])
