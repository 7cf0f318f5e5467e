"""What a dry run learned."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from jaxviz.checks.report import Report
from jaxviz.compiler.hlo.collectives import Collective
from jaxviz.display import pictures
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Placement

Key = TypeVar("Key", bound=Hashable)
VIEWS = ("memory", "traffic", "sources")


@dataclass(frozen=True, repr=False, kw_only=True)
class DryRun(Report):
    """The findings of `jv.dry_run`, with its figures. Bytes are for one device.

    `output_bytes` leaves out results that reuse a donated argument. `unread` describes
    operations that communicate but could not be read, and so are in no total.
    """

    placement: Placement
    mesh: DeviceMesh
    hardware: Hardware | None
    compiler: str
    target: str  # The kind of device that was compiled for.
    note: str
    argument_bytes: int
    output_bytes: int
    temp_bytes: int
    collectives: tuple[Collective, ...]
    unread: tuple[str, ...]

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.temp_bytes

    @property
    def fits(self) -> bool | None:
        """None without hardware."""
        return self.total_bytes <= self.hardware.memory_bytes if self.hardware else None

    @property
    def seconds(self) -> float | None:
        """A lower-bound estimate of one call's communication; None without the link speeds."""
        if self.hardware is None or any(c.seconds is None for c in self.collectives):
            return None
        return sum(collective.total_seconds for collective in self.collectives)

    def figure(self, view: Literal["memory", "traffic", "sources"] = "memory") -> Any:
        """Memory against capacity, traffic by mesh axis and kind, or the costliest lines."""
        if view not in VIEWS:
            raise ValueError(f"There is no view {view!r}. Choose from {', '.join(VIEWS)}.")
        return pictures(self, view)[0]

    @property
    def traffic_bytes(self) -> int:
        return sum(collective.total_bytes for collective in self.collectives)

    @property
    def is_partial(self) -> bool:
        return bool(self.unread) or any(c.count is None for c in self.collectives)

    def grouped(self, key: Callable[[Collective], Key]) -> dict[Key, list[Collective]]:
        """The costliest group first: by time where that is known, else by bytes."""
        groups = defaultdict(list)
        for collective in self.collectives:
            groups[key(collective)].append(collective)
        return dict(sorted(groups.items(), key=lambda pair: -self.cost(pair[1])))

    def cost(self, collectives: Sequence[Collective]) -> float:
        is_timed = self.seconds is not None
        return sum(c.total_seconds if is_timed else c.total_bytes for c in collectives)
