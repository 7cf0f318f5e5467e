import os

import pytest

from jaxviz._jax_internals import xla
from tests.helpers import struct

needs_cuda = pytest.mark.skipif(
    not xla.cuda_plugin() and not os.environ.get("REQUIRE_CUDA_COMPILER"),
    reason="needs the cuda-compiler extra",
)


def bf16(*shape):
    return struct(*shape, dtype="bfloat16")


def seen(run):
    return [(c.kind, c.axes, c.bytes, c.count) for c in run.collectives]


def codes(report):
    return [(finding.code, finding.severity) for finding in report.findings]
