"""Making the CPU compiler hold a bfloat16 step in memory as an accelerator's would.

It stores bfloat16 as float32, but float16 as it is. So it is given float16 in place of bfloat16,
and its texts are renamed back. The program is never run, so its arithmetic does not matter.
"""

import re
from dataclasses import fields, replace
from typing import Any, NamedTuple

import jax
from jaxlib.mlir import ir

from jaxviz.compiler.dump import Dump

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


class Disguise(NamedTuple):
    """A module in float16, the passes that it must be spared, and other compiler options."""

    module: Any
    passes: tuple[str, ...]
    options: dict[str, Any]


def disguised(module: Any) -> Disguise | None:
    """None if there is no bfloat16, or if it could not be told from the module's own float16."""
    text = module.operation.get_asm(enable_debug_info=True)
    if "bf16>" not in text or re.search(_ELEMENT.format("f16"), text):
        return None
    narrow = ir.Module.parse(re.sub(_ELEMENT.format("bf16"), "f16", text))
    # A step that multiplies in bfloat16 is meant for an accelerator. Others keep the CPU's figures.
    if re.search(r"stablehlo\.(dot_general|convolution).*bf16>", text):
        return Disguise(narrow, _WIDENING_PASSES + _HOARDING_PASSES, _LEAN_SCHEDULE)
    return Disguise(narrow, _WIDENING_PASSES, {})


def restored(dump: Dump) -> Dump:
    texts: dict[str, Any] = {}
    for field in fields(dump):
        if isinstance(text := getattr(dump, field.name), str):
            texts[field.name] = re.sub(r"f16\[(?<![\w/]f16\[)", "bf16[", text)
    return replace(dump, **texts)
