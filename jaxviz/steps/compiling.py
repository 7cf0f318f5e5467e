"""XLA's CPU and CUDA compilers, as the worker process calls them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.interpreters import mlir
from jaxlib import lapack, xla_client
from jaxlib.mlir import ir

from jaxviz.steps import dump
from jaxviz.steps.dump import CPU, CUDA, Dump

# Making the CPU compiler hold a bfloat16 step in memory as an accelerator's would.
#
# It stores bfloat16 as float32, but float16 as it is. So it is given float16 in place of bfloat16,
# and its texts are renamed back. The program is never run, so its arithmetic does not matter.


# The first makes float32 copies for each matmul. The others make them for each reduction, whose
# operand an accelerator would fuse away.
_WIDENING_PASSES = ("change-op-data-type", "tree_reduction_rewriter", "dot-library-rewriter")
# The first drops barriers, and with them what jax.checkpoint saves. The second keeps all of a
# layer's gradients whole until the last is made.
_HOARDING_PASSES = ("cse_barrier_expander", "cpu-all-reduce-combiner")
# The default schedule runs many operations at once, and so keeps their results alive together.
_LEAN_SCHEDULE: dict[str, Any] = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
if jax.__version_info__ >= (0, 10):
    _LEAN_SCHEDULE = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_ELEMENT = r"(?<=[x<]){}(?=>)"


class Bf16Disguise(NamedTuple):
    """A module in float16, the passes that it must be spared, and other compiler options."""

    module: Any
    passes: tuple[str, ...]
    options: dict[str, Any]


def disguise_bf16(module: Any) -> Bf16Disguise | None:
    """None if there is no bfloat16, or if it could not be told from the module's own float16."""
    text = module.operation.get_asm(enable_debug_info=True)
    if "bf16>" not in text or re.search(_ELEMENT.format("f16"), text):
        return None
    narrow = ir.Module.parse(re.sub(_ELEMENT.format("bf16"), "f16", text))
    # A step that multiplies in bfloat16 is meant for an accelerator. Others keep the CPU's figures.
    if re.search(r"stablehlo\.(dot_general|convolution).*bf16>", text):
        return Bf16Disguise(narrow, _WIDENING_PASSES + _HOARDING_PASSES, _LEAN_SCHEDULE)
    return Bf16Disguise(narrow, _WIDENING_PASSES, {})


def restore_bf16(dump: Dump) -> Dump:
    texts: dict[str, Any] = {}
    for field in fields(dump):
        if isinstance(text := getattr(dump, field.name), str):
            texts[field.name] = re.sub(r"f16\[(?<![\w/]f16\[)", "bf16[", text)
    return replace(dump, **texts)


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
class CompileJob:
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
class CompileResult:
    """What a compile gives besides its files. `inputs` and `outputs` are XLA's shardings."""

    target: str
    totals: dump.Totals
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    unknown_kernels: Sequence[str]
    is_disguised: bool = False  # Whether its texts have float16 in place of bfloat16.


def compile_job(job: CompileJob, folder: str) -> CompileResult:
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
            return CompileResult(
                target, totals, inputs, outputs, sorted(unknown), disguise is not None
            )


def custom_calls(module: Any) -> list[Any]:
    found = []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            found.append(operation)
        return mlir.ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _module(job: CompileJob, unknown: frozenset[str]) -> tuple[Any, Bf16Disguise | None]:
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
        return module, disguise_bf16(module) if job.compiler == CPU else None


def _compile(
    job: CompileJob, module: Any, devices: Sequence[Any], folder: str, disguise: Bf16Disguise | None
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
