"""What is known of a step beyond the compiler's own texts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from jaxviz.checks.report import Finding
from jaxviz.compiler import code
from jaxviz.compiler.workload import Training
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Leaf, Placement


@dataclass(frozen=True, kw_only=True)
class Context:
    """What `reading.read` needs besides a `Dump`.

    Attributes:
        placement: The step's array arguments, as they were compiled for and in that order.
        mesh: A device's number in the program is its row-major position in this mesh.
        compiler: "cpu" or "cuda".
        target: The kind of device that was compiled for.
        note: Why the CPU compiler took over from the CUDA compiler, or which dump was read.
        findings: What is known already: the plan's warnings, and notes on stand-ins.
        donated: The paths of the donated arguments.
        successors: By an argument's path, the result that replaces it in the next call, placed
            as the compiler returns it. Its dtype may differ from the argument's.
        fit_unknown: Why the temporaries say nothing of the hardware's, if they do not.
        read_sources: Gives the text of those of the named files that may be read.
    """

    placement: Placement
    mesh: DeviceMesh
    hardware: Hardware | None
    compiler: str
    target: str
    note: str = ""
    findings: Sequence[Finding] = ()
    donated: frozenset[str] = frozenset()
    successors: Mapping[str, Leaf] = field(default_factory=dict)
    unread: Sequence[str] = ()
    fit_unknown: str = ""
    training: Training | None = None
    read_sources: Callable[[Collection[str]], dict[str, str]] = code.read_own
