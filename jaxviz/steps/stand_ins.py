"""What is compiled in place of kernels that need a real accelerator. It is never run."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir as mlir_internals
from jax.extend.core.primitives import ragged_all_to_all_p
from jax.interpreters import mlir
from jax.sharding import Mesh

from jaxviz._jax_internals import hooks, outside_state, shard_map_mesh
from jaxviz.hardware import machine
from jaxviz.hardware.accelerators import Hardware
from jaxviz.steps import stopping
from jaxviz.steps.compiling import OPAQUE
from jaxviz.steps.hlo import work

RAGGED_ALL_TO_ALL = (
    "ragged_all_to_all is compiled as an opaque call. Its buffers count, and its traffic does not."
)
_CUDNN = (
    "cuDNN attention needs a real GPU. Arithmetic on the same inputs and results, with no matrix "
    "of scores, stands in. The kernel's FLOPs count, and its workspace is left out."
)
_PALLAS = (
    "The Pallas kernel {} is compiled as an opaque call. Its inputs and results count, and so do "
    "the FLOPs of its cost_estimate, if any. Its own traffic and scratch memory are left out."
)
_RAGGED_DOT = (
    "The CPU compiler would expand ragged_dot once for each group. One dense product with the "
    "same FLOPs and result stands in."
)
_CUDNN_VERSION = 91200


@contextmanager
def cudnn_assumed() -> Iterator[None]:
    """In this thread, answer as an H100 with a recent cuDNN would.

    JAX asks for a GPU and its cuDNN as soon as it traces cuDNN attention, and raises without
    them. A real call in another thread must still get that refusal.
    """

    def has_capability(capability: str) -> bool:
        return float(capability) <= 9

    with (
        hooks.replaced(cudnn, "check_cudnn_version", lambda _: lambda: _CUDNN_VERSION),
        hooks.replaced(cudnn, "check_compute_capability", lambda _: has_capability),
    ):
        yield


def _warn_unless_of_donation(message: Any, category: Any = None, stacklevel: int = 1) -> None:
    if not str(message).startswith("Some donated buffers were not usable"):
        warnings.warn(message, category, stacklevel=stacklevel + 1)


def lower(traced: Any, platform: str, is_for_gpus: bool) -> tuple[jax.stages.Lowered, list[str]]:
    """The lowered step, and a sentence on each kind of thing that stood in."""
    notes: dict[str, None] = {}

    def noting(note: str, rule: Callable[..., Any]) -> Callable[..., Any]:
        def noted(ctx: Any, *operands: Any, **params: Any) -> Any:
            name = params.get("name") or getattr(params.get("jaxpr"), "debug_info", None)
            notes[note.format(repr(getattr(name, "func_name", name)))] = None
            return rule(ctx, *operands, **params)

        return noted

    rules = {
        cudnn._dot_product_attention_fwd_p_wrapper: noting(_CUDNN, _forward),  # noqa: SLF001
        cudnn._dot_product_attention_bwd_p_wrapper: noting(_CUDNN, _backward),  # noqa: SLF001
    }
    if pallas := sys.modules.get("jax._src.pallas.pallas_call"):
        rules[pallas.pallas_call_p] = noting(_PALLAS, _kernel)
    if platform == "cpu":
        rules[ragged_all_to_all_p] = noting(RAGGED_ALL_TO_ALL, _ragged_all_to_all)
    if not is_for_gpus:  # The CUDA compiler does expand it.
        rules[jax._src.lax.lax.ragged_dot_general_p] = noting(_RAGGED_DOT, _ragged_dot)  # noqa: SLF001
    overrides: Any = tuple(rules.items())
    parameters = mlir.LoweringParameters(override_lowering_rules=overrides)
    # JAX warns of a donation that it cannot use, which a finding reports with its cause. Warning
    # filters hold for the whole process, so the warning is dropped where JAX gives it.
    quiet = SimpleNamespace(warn=_warn_unless_of_donation)
    with hooks.replaced(mlir_internals, "warnings", lambda _: quiet):
        lowered = traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)
    return lowered, list(notes)


def _kernel(ctx: Any, *operands: Any, **params: Any) -> Any:
    bounds = params["grid_mapping"].num_dynamic_grid_bounds
    aliases = {bounds + given: made for given, made in params["input_output_aliases"]}
    results = jax.ffi.ffi_lowering(OPAQUE, operand_output_aliases=aliases)(ctx, *operands)
    if results and (estimate := params["cost_estimate"]):
        call: Any = results[0]
        stated: Any = {work.STATED: mlir.ir.StringAttr.get(str(int(estimate.flops)))}
        call.owner.attributes["mhlo.frontend_attributes"] = mlir.ir.DictAttr.get(stated)
    return results


def _ragged_all_to_all(ctx: Any, *operands: Any, **_: Any) -> Any:
    return jax.ffi.ffi_lowering(OPAQUE, operand_output_aliases={1: 0})(ctx, *operands)


def _ragged_dot(ctx: Any, *operands: Any, **params: Any) -> Any:
    numbers, [result] = params["ragged_dot_dimension_numbers"], ctx.avals_out
    groups = tuple(numbers.rhs_group_dimensions)

    def without_groups(dimensions: Any) -> tuple[int, ...]:
        return tuple(d - sum(group < d for group in groups) for d in dimensions)

    def product(left: jax.Array, right: jax.Array, *_: Any) -> jax.Array:
        (left_summed, right_summed), (left_batch, right_batch) = numbers.dot_dimension_numbers
        pairs = (
            (left_summed, without_groups(right_summed)),
            (left_batch, without_groups(right_batch)),
        )
        dense = lax.dot_general(left, right.max(groups), pairs, preferred_element_type=result.dtype)
        return jnp.broadcast_to(dense, result.shape)

    return mlir.lower_fun(product, multiple_results=False)(ctx, *operands)


def _attention(
    function: Callable[..., list[jax.Array]], ctx: Any, *operands: Any, **params: Any
) -> Any:
    """Ordinary operations, unlike an opaque call, are partitioned by batch and head as cuDNN is."""
    is_heads_first = params["layout"] == cudnn.AttentionLayout.BNTH.value

    def fitted(*arrays: jax.Array) -> list[jax.Array]:
        time = 2 if is_heads_first else 1
        each = work.attention_flops(
            arrays[0].shape[time],
            arrays[1].shape[time],
            is_causal="CAUSAL" in params["mask_type"].name,
            window=params["sliding_window_length"],
            is_backward=function is _attend_back,
        )
        results = function(time, jax.named_call(jnp.multiply, name=work.stating(each)), *arrays)
        pairs = zip(results, ctx.avals_out, strict=False)
        return [_resized(result, like.shape).astype(like.dtype) for result, like in pairs]

    return mlir.lower_fun(fitted, multiple_results=True)(ctx, *operands)


def _attend(
    time: int, times: Any, query: Any, key: Any, value: Any, bias: Any, *_: Any
) -> list[jax.Array]:
    """`times` is the one multiplication that carries the kernel's FLOPs."""
    output = times(query, _summary(key, time, query)) + _summary(value, time, query) + bias.sum()
    statistics = output.astype("float32").sum(-1)
    return [output, statistics if time == 2 else statistics.swapaxes(1, 2)]


def _attend_back(
    time: int, times: Any, query: Any, key: Any, value: Any, bias: Any, *rest: Any
) -> list[Any]:
    statistics, output, cotangent = rest[6:9]
    statistics = statistics[: len(query), :, :, None].astype(query.dtype)
    statistics = statistics if time == 2 else statistics.swapaxes(1, 2)
    d_query = times(query, _resized(output * cotangent * statistics, query.shape))
    d_key, d_value = (x * _summary(d_query, time, x) for x in (key, value))
    return [d_query, d_key, d_value, bias * d_query.sum()]


def _summary(x: jax.Array, time: int, like: jax.Array) -> jax.Array:
    """One number for each example and each head of `like`, which may have more heads or fewer."""
    heads = 3 - time
    summed = x.sum((time, 3)).astype(like.dtype)
    if summed.shape[1] > like.shape[heads]:
        summed = summed.reshape(len(summed), like.shape[heads], -1).sum(2)
    return jnp.expand_dims(_resized(summed, (len(like), like.shape[heads])), (time, 3))


def _resized(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    for axis, length in enumerate(shape):
        if x.shape[axis] < length:
            x = jnp.repeat(x, -(-length // x.shape[axis]), axis)
    return x[tuple(map(slice, shape))]


_forward, _backward = partial(_attention, _attend), partial(_attention, _attend_back)


# A mesh of CPU devices that pose as the planned hardware.
#
# Real models read `mesh.devices` to choose between a fused kernel and a fallback for the CPU. They
# must take the branch that they would on the hardware. JAX itself is given the CPU devices.


# A mesh can outlive its dry run in a cache, so its devices pose only while this is set.
_HARDWARE: ContextVar[Hardware | None] = ContextVar("hardware", default=None)


def able_to_pose(mesh: Mesh) -> Mesh:
    """A mesh equal to `mesh`, whose devices follow `posing_as`."""
    copy = object.__new__(Mesh)  # Mesh(...) would return the object that real calls share.
    vars(copy).update(vars(mesh), devices=mesh.devices.view(_Grid))
    return copy


@contextmanager
def posing_as(hardware: Hardware | None) -> Iterator[None]:
    """Those devices give this hardware's `platform` and `device_kind` to the user's code."""
    token = _HARDWARE.set(hardware if hardware and hardware.platform != "cpu" else None)
    try:
        yield
    finally:
        _HARDWARE.reset(token)


class _Device:
    def __init__(self, device: Any) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        if name in ("platform", "device_kind") and (hardware := _shown_to_caller()):
            return hardware.platform if name == "platform" else hardware.name
        return getattr(self._device, name)


class _Grid(np.ndarray):
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        if isinstance(found, np.ndarray) or not _shown_to_caller():
            return found
        return _Device(found)

    @property
    def flat(self) -> Any:
        devices = np.asarray(self).flat
        return np.array(list(map(_Device, devices))).flat if _shown_to_caller() else devices


def _shown_to_caller() -> Hardware | None:
    caller = sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001
    return None if caller.startswith(("jax.", "jaxviz.", "numpy.")) else _HARDWARE.get()


# JAX keeps a jitted function's trace by this value too, so a real call never gets a dry run's.
_TRACED_WITH = jax.make_user_context()


def stand_in_devices(number: int) -> list[Any]:
    """CPU devices to trace for. With too few, one is listed many times, and nothing can be run."""
    machine.attached()
    cpus = jax.local_devices(backend="cpu")
    return cpus[:number] if number <= len(cpus) else cpus[:1] * number


@contextmanager
def isolated(
    logical_axes: Sequence[tuple[str, Any]] = (), hardware: Hardware | None = None
) -> Iterator[None]:
    """The setting in which a step is built and traced. All of it holds for this thread alone."""
    with ExitStack() as stack:
        rules: Sequence[Any] = ()
        if spmd := sys.modules.get("flax.core.spmd"):
            # The plan's rules replace those that are set for the same names.
            names = {name for name, _ in logical_axes}
            others = [rule for rule in spmd.get_logical_axis_rules() or () if rule[0] not in names]
            rules = (*logical_axes, *others)
            stack.enter_context(spmd.logical_axis_rules(rules))
        # JAX makes a thread wait for a trace with the same key that another has begun. The count
        # keeps a dry run from waiting for one that Stop has abandoned.
        key = (repr(rules), hardware and hardware.name, stopping.times_abandoned())
        stack.enter_context(_TRACED_WITH(key))
        stack.enter_context(shard_map_mesh.following_context())
        stack.enter_context(outside_state.objects_kept())
        stack.enter_context(cudnn_assumed())
        stack.enter_context(posing_as(hardware))
        yield
