"""Keeping the CPU compiler from widening bfloat16, which would double most activations.

It stores bfloat16 as float32, but float16 as it is. So it is given float16 in place of bfloat16,
and its texts are renamed back. The program is never run, so its arithmetic does not matter.
"""

import re
from dataclasses import fields, replace
from typing import Any

import jax
from jaxlib.mlir import ir

from jaxviz.compiler.dump import Dump

# What else the CPU compiler does at a cost in memory that an accelerator's does not pay.
WASTEFUL_PASSES = (
    "change-op-data-type",  # It makes float32 copies for each matmul,
    "tree_reduction_rewriter",  # and these two make them for each reduction.
    "dot-library-rewriter",
    "cse_barrier_expander",  # It drops barriers, and with them what jax.checkpoint saves.
    "cpu-all-reduce-combiner",  # It keeps all of a layer's gradients whole until the last is made.
)
# By default it orders operations to run many at once, and so keeps their results alive together.
LEAN_SCHEDULE: dict[str, Any] = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
if jax.__version_info__ >= (0, 10):
    LEAN_SCHEDULE = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_ELEMENT = r"(?<=[x<]){}(?=>)"


def disguised(module: Any) -> Any | None:
    """None if there is no bfloat16, or if it could not be told from the module's own float16."""
    text = module.operation.get_asm(enable_debug_info=True)
    if "bf16>" not in text or re.search(_ELEMENT.format("f16"), text):
        return None
    return ir.Module.parse(re.sub(_ELEMENT.format("bf16"), "f16", text))


def restored(dump: Dump) -> Dump:
    texts: dict[str, Any] = {}
    for field in fields(dump):
        if isinstance(text := getattr(dump, field.name), str):
            texts[field.name] = re.sub(r"f16\[(?<![\w/]f16\[)", "bf16[", text)
    return replace(dump, **texts)
