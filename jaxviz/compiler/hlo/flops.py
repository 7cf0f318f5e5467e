"""The arithmetic of one instruction. A multiply and an add count as two."""

import math
import re

from jaxviz.compiler.hlo.flow import MATMULS
from jaxviz.compiler.hlo.module import Computation, Instruction, integers

STATED = "jaxviz_flops"  # Under this name, a stand-in says what the real kernel computes.
# A kernel keeps what is made in this scope on the chip, so none of it is memory traffic.
FUSED_SCOPE = "fused_attention"
_FOR_EACH_ELEMENT = re.compile(rf"{STATED}_(\d+)\)*/[^/]*\Z")
_FOR_THE_CALL = re.compile(rf'(?:{STATED}=|"cost_estimate": ?\{{[^}}]*?"flops": ?)"?(\d+)')
_LIBRARY_CALL = re.compile(r'custom_call_target="__(cublas\$|cudnn\$conv)')
_ATTENTION = re.compile(r"attention|attn|flash|splash|mha", re.IGNORECASE)
_OPCODES = MATMULS | {"custom-call", "multiply"}


def stating(flops: int) -> str:
    """A scope for a multiply, each element of which stands for this many. XLA shards them."""
    return f"{STATED}_{flops}"


def of_attention(
    queries: int, keys: int, *, is_causal: bool, window: int | None, is_backward: bool
) -> int:
    """For each element of the query. A fused kernel skips what its mask hides."""
    seen: float = min(keys, window or keys)
    if is_causal:  # The first queries see fewer.
        rising = min(seen, queries)
        seen = (rising * rising / 2 + (queries - rising) * seen) / max(1, queries)
    # Forward there are two matmuls. Backward there are four, and the scores are computed again.
    return round(2 * seen * (5 if is_backward else 2))


def of(computation: Computation, instruction: Instruction) -> int:
    """0 for all but matmuls, convolutions, and kernels whose arithmetic is known."""
    opcode, rest = instruction.opcode, instruction.rest
    if opcode not in _OPCODES:
        return 0
    if opcode == "multiply":
        stated = STATED in rest and _FOR_EACH_ELEMENT.search(instruction.op_name)
        return int(stated[1]) * instruction.size if stated else 0
    # In a finished GPU program, most matmuls and convolutions are calls to cuBLAS and cuDNN.
    if opcode in MATMULS or _LIBRARY_CALL.search(rest):
        return _of_product(computation, instruction)
    if "__cudnn$fmha" in rest:
        return _of_cudnn_attention(computation, instruction)
    estimate = _FOR_THE_CALL.search(rest)
    return int(estimate[1]) if estimate else 0


def is_attention(product: Instruction) -> bool:
    """Whether something that has FLOPs is a fused attention kernel, or a tile of one."""
    if product.opcode in MATMULS or _LIBRARY_CALL.search(product.rest):
        return FUSED_SCOPE in product.op_name
    return product.opcode == "multiply" or _ATTENTION.search(product.rest) is not None


def _of_cudnn_attention(computation: Computation, call: Instruction) -> int:
    config = call.rest.partition('"intermediate_tensor_shape"')[2].partition('"dimensions"')[2]
    *_, queries, keys = integers(config.partition("]")[0])
    window = re.search(r'"sliding_window_length": ?"?(\d+)', call.rest)
    each = of_attention(
        queries,
        keys,
        is_causal='CAUSAL"' in call.rest,
        window=int(window[1]) if window else None,
        is_backward=bool(re.search(r"fmha\w*Backward", call.rest)),
    )
    return each * computation[call.operands[0]].size


def _of_product(computation: Computation, instruction: Instruction) -> int:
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
