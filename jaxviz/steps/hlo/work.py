"""The work of a program: its FLOPs, how many of them devices repeat, and its memory traffic."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import axes_of, ways
from jaxviz.steps.hlo import flow, values
from jaxviz.steps.hlo.flow import MATMULS, Spot
from jaxviz.steps.hlo.module import Computation, Instruction, UnreadableError, integers
from jaxviz.steps.hlo.program import Program, operation_of
from jaxviz.steps.records import Array, Where, Work

STATED = "jaxviz_flops"  # Under this name, a stand-in says what the real kernel computes.
# A kernel keeps what is made in this scope on the chip, so none of it is memory traffic.
FUSED_SCOPE = "fused_attention"
_FOR_EACH_ELEMENT = re.compile(rf"{STATED}_(\d+)\)*/[^/]*\Z")
_EXPANDED_BY_JAX = re.compile(r"\bjaxviz_groups_([1-9]\d*)")
_FOR_THE_CALL = re.compile(rf'(?:{STATED}=|"cost_estimate": ?\{{[^}}]*?"flops": ?)"?(\d+)')
_LIBRARY_CALL = re.compile(r'custom_call_target="__(cublas\$|cudnn\$conv)')
_ATTENTION = re.compile(r"attention|attn|flash|splash|mha", re.IGNORECASE)
_OPCODES = MATMULS | {"custom-call", "multiply"}
# Chosen. With no idle axis, a device that does less than this times its share of the FLOPs is
# taken to pad an uneven split, and not to repeat work.
_PADDING = 1.25
_MOST_AXES = 8  # Every subset of this many mesh axes is tried as the cause of repeated work.
# These may access only a part of an array, as with an embedding or a KV cache.
_PARTIAL = frozenset(
    {"slice", "dynamic-slice", "gather", "dynamic-update-slice", "scatter"}
    | {"conditional", "custom-call"}
)


class Expansion(NamedTuple):
    """The FLOPs of `ragged_dot`s that run as dense products. `where` is the costliest.

    `needed` are those of a grouped kernel, and `counted` those that a run's `work` has for them.
    """

    where: Where
    needed: int
    dense: int
    counted: int


def expanded_over(groups: int) -> str:
    """A scope for JAX's own expansion of a `ragged_dot`, which leaves no other sign in the HLO."""
    return f"jaxviz_groups_{groups}"


def stating(flops: int) -> str:
    """A scope for a multiply, each element of which stands for this many. XLA shards them."""
    return f"{STATED}_{flops}"


def attention_flops(
    queries: int, keys: int, *, is_causal: bool, window: int | None, is_backward: bool
) -> int:
    """For each element of the query. A fused kernel skips what its mask hides."""
    seen: float = min(keys, window or keys)
    if is_causal:  # The first queries see fewer.
        rising = min(seen, queries)
        seen = (rising * rising / 2 + (queries - rising) * seen) / max(1, queries)
    # Forward there are two matmuls. Backward there are four, and the scores are computed again.
    return round(2 * seen * (5 if is_backward else 2))


def flops_of(computation: Computation, instruction: Instruction) -> int:
    """0 for all but matmuls, convolutions, and kernels whose arithmetic is known."""
    opcode, rest = instruction.opcode, instruction.rest
    if opcode not in _OPCODES:
        return 0
    if opcode == "multiply":
        stated = STATED in rest and _FOR_EACH_ELEMENT.search(instruction.op_name)
        return int(stated[1]) * instruction.size if stated else 0
    # In a finished GPU program, most matmuls and convolutions are calls to cuBLAS and cuDNN.
    if opcode in MATMULS or _LIBRARY_CALL.search(rest):
        return _matmul_flops(computation, instruction)
    if "__cudnn$fmha" in rest:
        return _cudnn_attention_flops(computation, instruction)
    estimate = _FOR_THE_CALL.search(rest)
    return int(estimate[1]) if estimate else 0


def _is_attention(product: Instruction) -> bool:
    """Whether something that has FLOPs is a fused attention kernel, or a tile of one."""
    if product.opcode in MATMULS or _LIBRARY_CALL.search(product.rest):
        return FUSED_SCOPE in product.op_name
    return product.opcode == "multiply" or _ATTENTION.search(product.rest) is not None


def _cudnn_attention_flops(computation: Computation, call: Instruction) -> int:
    config = call.rest.partition('"intermediate_tensor_shape"')[2].partition('"dimensions"')[2]
    *_, queries, keys = integers(config.partition("]")[0])
    window = re.search(r'"sliding_window_length": ?"?(\d+)', call.rest)
    each = attention_flops(
        queries,
        keys,
        is_causal='CAUSAL"' in call.rest,
        window=int(window[1]) if window else None,
        is_backward=bool(re.search(r"fmha\w*Backward", call.rest)),
    )
    return each * computation[call.operands[0]].size


def _matmul_flops(computation: Computation, instruction: Instruction) -> int:
    result = instruction.arrays[0]
    left, right = (computation[name].arrays[0] for name in instruction.operands[:2])
    if labels := re.search(r"dim_labels=(\w+)_(\w+)->", instruction.attributes):
        if "convBackwardInput" in instruction.rest:  # The labels are the forward operation's.
            result = left
        elif "convBackwardFilter" in instruction.rest:
            result, right = right, result
        holes = re.search(r"lhs_dilate=([\dx]+)", instruction.attributes)
        dilation = math.prod(integers(holes[1])) if holes else 1
        return 2 * result.size * right.size // max(1, right.shape[labels[2].index("o")] * dilation)
    in_config = re.search(r'"lhs_contracting_dimensions":\[(.*?)\]', instruction.rest)
    summed = integers(in_config[1]) if in_config else instruction.numbers("lhs_contracting_dims")
    flops = 2 * result.size * math.prod(left.shape[dimension] for dimension in summed)
    if set(summed) & set(instruction.numbers("lhs_ragged_dims")):  # Each row is in one group.
        return flops // max(1, result.shape[0])
    return flops


class _WorkKey(NamedTuple):
    """Matmuls that agree in these are added up into one `Work`."""

    where: Where
    dtype: str
    is_sure: bool
    is_attention: bool


def read_work(per_device: Program, pre_spmd: Program, mesh: DeviceMesh) -> list[Work]:
    """One device's work, held against its fair share of `pre_spmd`, if that is not empty."""
    totals: Counter[_WorkKey] = Counter()
    moved: defaultdict[_WorkKey, Counter[str]] = defaultdict(Counter)
    done: Counter[Where] = Counter()
    for computation, matmul, key, flops in _matmuls(per_device):
        if not key.is_attention:
            moved[key].update(
                _matmul_traffic(computation, matmul, per_device.count(computation.name) or 1)
            )
        totals[key] += flops
        done[key.where] += flops
    share, idle = _fair_shares(pre_spmd, mesh)
    found = []
    for key, flops in totals.items():
        where, dtype, is_sure, is_attention = key
        repeats = done[where] / share[where] if share[where] else 1.0
        if repeats < _PADDING and not (repeats > 1 and idle[where].total()):
            repeats = 1.0
        axes = _repeating_axes(repeats, idle[where], mesh) if repeats > 1 else ()
        details = {**moved[key], **where.place(), "is_attention": is_attention}
        found.append(Work(flops, repeats, axes, dtype, is_sure, **details))
    return found


def _fair_shares(
    pre_spmd: Program, mesh: DeviceMesh
) -> tuple[defaultdict[Where, float], defaultdict[Where, Counter[str]]]:
    """For each place, a device's FLOPs if all shared them, and the axes that do not shard it.

    Such an idle axis is counted once for each matmul whose operands it does not shard either.
    """
    share: defaultdict[Where, float] = defaultdict(float)
    idle: defaultdict[Where, Counter[str]] = defaultdict(Counter)
    mesh_axes = {axis for axis, length in mesh.sizes.items() if length > 1}
    for computation, matmul, key, flops in _matmuls(pre_spmd):
        try:
            result = values.read_sharding(matmul.sharding, mesh)
            operands = [
                values.read_sharding(computation[x].sharding, mesh) for x in matmul.operands
            ]
        except UnreadableError:
            share[key.where] = math.inf  # No repetition is claimed for this place.
            continue
        # Inside a shard_map, shapes are already those of one device along the manual axes.
        share[key.where] += flops * ways(result.manual, result.mesh.sizes) / mesh.size
        for axis in mesh_axes - result.axes:
            idle[key.where][axis] += all(axis not in operand.axes for operand in operands)
    return share, idle


def _matmul_traffic(computation: Computation, matmul: Instruction, count: int) -> dict[str, int]:
    operands = [array for name in matmul.operands for array in computation[name].arrays]
    results = [array for array in matmul.arrays if array.dtype != "s8"]  # Not cuBLAS's workspace.
    return {
        "operand_bytes": count * sum(array.nbytes for array in operands),
        "result_bytes": count * sum(array.nbytes for array in results),
        "calls": count,
    }


def _repeating_axes(repeats: float, idle: Counter[str], mesh: DeviceMesh) -> tuple[str, ...]:
    """The axes that explain a factor. Those that shard no operand either are the likeliest."""
    # With no idle axis, XLA gathers the operands because it cannot partition the operation.
    likeliest = [x for x in mesh.axis_names if (x in idle or not idle) and mesh.sizes[x] > 1]
    likeliest.sort(key=lambda axis: -idle[axis])
    for number in range(1, len(likeliest[:_MOST_AXES]) + 1):
        for axes in itertools.combinations(likeliest[:_MOST_AXES], number):
            if math.isclose(ways(axes, mesh.sizes), repeats, rel_tol=0.05):
                return tuple(axis for axis in mesh.axis_names if axis in axes)
    return tuple(axis for axis in likeliest if idle[axis]) or tuple(likeliest)


def _operand_as_multiplied(computation: Computation, name: str) -> Array:
    """An operand, or the float8 that it is a scaled copy of: XLA then multiplies in float8."""
    source = computation[name]
    while source.opcode in flow.MOVES or source.opcode == "multiply":
        inputs = [
            x for x in map(computation.__getitem__, source.operands) if x.opcode != "broadcast"
        ]
        if len(inputs) != 1:
            break
        if (source := inputs[0]).arrays[0].dtype.startswith("f8"):
            return source.arrays[0]
    return computation[name].arrays[0]


def _matmuls(program: Program) -> Iterator[tuple[Computation, Instruction, _WorkKey, int]]:
    for computation, instruction, count in program.running():
        if flops := flops_of(computation, instruction):
            operands = [
                _operand_as_multiplied(computation, name) for name in instruction.operands[:2]
            ]
            if instruction.opcode == "custom-call":  # A kernel's first operands may be indices.
                arrays = [computation[name].arrays[0] for name in instruction.operands]
                operands = sorted(arrays, key=lambda array: array.size)[-2:]
            widest = max(operands or instruction.arrays, key=lambda array: array.item_bits)
            where = program.sources.own(computation, instruction)
            key = _WorkKey(where, widest.jax_dtype, count is not None, _is_attention(instruction))
            yield computation, instruction, key, flops * (count or 1)


def read_expansion(per_device: Program, optimized: Program) -> Expansion | None:
    """What the step's `ragged_dot`s became, if the compiler has no kernel for them."""
    needed: Counter[Where] = Counter()
    dense = counted = 0
    for _, matmul, key, flops in _matmuls(per_device):
        if groups := _EXPANDED_BY_JAX.search(matmul.op_name):
            needed[key.where] += flops // int(groups[1])
            dense += flops
            counted += flops
        elif matmul.opcode == "ragged-dot":
            needed[key.where] += flops
            counted += flops
    if needed and not dense:  # The CUDA compiler expands it after partitioning.
        for _, matmul, _, flops in _matmuls(optimized):
            if operation_of(matmul.op_name) == "ragged_dot_general":
                dense += flops
    if dense <= needed.total():
        return None
    [(where, _)] = needed.most_common(1)
    return Expansion(where, needed.total(), dense, counted)


def scanned_axes(pre_spmd: Program, mesh: DeviceMesh) -> dict[str, Where]:
    """The axes that shard a dimension which a scan runs over, and that scan."""
    found = {}
    for computation, instruction in pre_spmd.module:
        if instruction.opcode == "dynamic-slice" and flow.is_scan_slice(instruction):
            sharding = values.read_sharding(computation[instruction.operands[0]].sharding, mesh)
            for part in axes_of(sharding.spec[0]) if sharding.spec else ():
                axis = part if part in mesh.sizes else part.rpartition(":")[0]
                found[axis] = pre_spmd.sources.own(computation, instruction)
    return found


def memory_traffic(program: Program) -> int:
    """A lower bound on the bytes that any compiler has to move through a device's memory.

    It counts arguments that are read whole, results that are written whole, and what scans save.
    Whatever a fusion could avoid, or whatever is in doubt, is left out.
    """
    module = program.module
    trails = [list(flow.backwards(module, result)) for result in flow.results(module)]
    total = sum(_bytes_written(program, trail) for trail in trails)
    unchanged = {trail[-1].instruction for trail in trails}
    entry = module.computations[module.entry]
    for parameter in entry.parameters.values():
        total += _bytes_read(program, Spot(entry, parameter), is_returned=parameter in unchanged)
    return total + _bytes_saved_by_scans(
        program, {spot.instruction for trail in trails for spot in trail}
    )


def _bytes_written(program: Program, trail: list[Spot]) -> int:
    """`trail` leads from a result back to what computed it."""
    if trail[-1].instruction.opcode == "parameter":
        return 0
    nbytes = _in_device_memory(trail[0])
    for spot in trail:
        if spot.instruction.opcode == "dynamic-update-slice":
            nbytes = min(nbytes, _in_all_iterations(program, spot.operand(1)))
        elif spot.instruction.opcode in ("scatter", "conditional", "custom-call"):
            return 0
    return nbytes


def _bytes_read(program: Program, parameter: Spot, *, is_returned: bool) -> int:
    nbytes = _in_device_memory(parameter)
    for use in flow.uses(program.module, parameter):
        if use.user is None and is_returned:
            continue  # What is returned unchanged need not be read.
        if use.user is not None and use.user.opcode in _PARTIAL:
            continue
        if use.sliced is None:
            return nbytes
        elements = _in_all_iterations(program, use.sliced) * 8 // use.sliced.array.item_bits
        return min(nbytes, elements * parameter.array.item_bits // 8)
    return 0


def _in_device_memory(spot: Spot) -> int:
    return 0 if "S(" in spot.type or "token" in spot.type else spot.array.nbytes


def _in_all_iterations(program: Program, spot: Spot) -> int:
    return spot.array.nbytes * (program.count(spot.computation.name) or 0)


def _bytes_saved_by_scans(program: Program, returned: set[Instruction]) -> int:
    """One scan stacks an array, and another reads it back."""
    stacks: dict[Instruction, int] = {}
    for computation, instruction, count in program.running():
        if instruction.opcode == "dynamic-slice" and flow.is_scan_slice(instruction):
            for spot in flow.backwards(program.module, Spot(computation, instruction)):
                earlier = spot.instruction
                if earlier.opcode == "dynamic-update-slice" and flow.is_scan_slice(earlier):
                    stacks[earlier] = instruction.arrays[0].nbytes * (count or 0)
                    break
    return sum(nbytes * (1 if stack in returned else 2) for stack, nbytes in stacks.items())
