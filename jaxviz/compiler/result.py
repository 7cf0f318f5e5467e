"""What a dry run learned, what is wrong with it, and how far to trust it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from jaxviz.checks.report import Finding, Report
from jaxviz.compiler import gathers
from jaxviz.compiler.backends import CUDA, Compiled
from jaxviz.compiler.hlo.collectives import Collective, read
from jaxviz.display import picture
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Placement
from jaxviz.planning import memory
from jaxviz.text import count, duration, listed, size

Key = TypeVar("Key", bound=Hashable)
VIEWS = ("memory", "traffic", "sources")


class DryRun(Report):
    """The findings of `jv.dry_run`, with its figures. Bytes are for one device.

    `output_bytes` leaves out results that reuse a donated argument. `unread` describes
    operations that communicate but could not be read, and so are in no total.
    """

    def __init__(
        self,
        compiled: Compiled,
        placement: Placement,
        mesh: DeviceMesh,
        hardware: Hardware | None,
        plan_findings: Sequence[Finding],
        note: str,
    ) -> None:
        self.placement, self.hardware, self.compiler = placement, hardware, compiled.compiler
        self._mesh, self._target, self._note = mesh, compiled.device_kind, note
        sizes = compiled.memory
        # The CPU's compiler takes host memory for the device's own.
        offloaded = sum(leaf.shard_bytes for leaf in placement if leaf.memory_kind != "device")
        arguments = sizes.argument_size_in_bytes + sizes.host_argument_size_in_bytes
        self.argument_bytes: int = arguments - offloaded
        self.output_bytes: int = max(0, sizes.output_size_in_bytes - sizes.alias_size_in_bytes)
        self.temp_bytes: int = sizes.temp_size_in_bytes
        found, unread = read(compiled.hlo, mesh, hardware, is_final=self.compiler == CUDA)
        self.collectives, self.unread = tuple(found), tuple(unread)
        large = gathers.findings(found, placement, hardware)
        super().__init__([*self._memory_findings(), *plan_findings, *large, *self._gaps()])

    __eq__, __hash__ = object.__eq__, object.__hash__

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
        return sum(collective._total_seconds for collective in self.collectives)

    def figure(self, view: Literal["memory", "traffic", "sources"] = "memory") -> Any:
        """Memory against capacity, traffic by mesh axis and kind, or the costliest lines."""
        if view not in VIEWS:
            raise ValueError(f"There is no view {view!r}. Choose from {', '.join(VIEWS)}.")
        return picture(self, view)

    def _figures(self) -> list[Any]:
        return [picture(self, view) for view in (VIEWS if self.collectives else VIEWS[:1])]

    @property
    def _traffic_bytes(self) -> int:
        return sum(collective._total_bytes for collective in self.collectives)

    @property
    def _is_partial(self) -> bool:
        return bool(self.unread) or any(c.count is None for c in self.collectives)

    def _grouped(self, key: Callable[[Collective], Key]) -> dict[Key, list[Collective]]:
        """The costliest group first: by time where that is known, else by bytes."""
        groups = defaultdict(list)
        for collective in self.collectives:
            groups[key(collective)].append(collective)
        return dict(sorted(groups.items(), key=lambda pair: -self._cost(pair[1])))

    def _cost(self, collectives: Sequence[Collective]) -> float:
        is_timed = self.seconds is not None
        return sum(c._total_seconds if is_timed else c._total_bytes for c in collectives)

    def _summary(self, collectives: Sequence[Collective]) -> str:
        text = size(sum(collective._total_bytes for collective in collectives))
        if self.seconds is not None:
            text += f", ≥ {duration(self._cost(collectives))}"
        return text + " (count unknown, taken as 1)" * any(c.count is None for c in collectives)

    def _facts(self) -> list[tuple[str, str]]:
        hardware = self.hardware
        room = ""
        if hardware:
            room = f" {'Fits' if self.fits else 'Does not fit'} in {hardware._capacity}."
        traffic = "No collective" + " that could be read" * bool(self.unread) + "."
        if self.collectives:
            traffic = f"{count(len(self.collectives), 'collective')}, a device and call: "
            traffic += f"{self._summary(self.collectives)}."
        if self.seconds:
            traffic += " Times are lower-bound estimates from link speeds, not measurements."
        devices = f"{self._mesh.size:,} × {hardware.name}" if hardware else self._mesh.roster
        return [
            ("Dry run", f"{self._mesh} on {devices}. Compiled only: nothing was executed."),
            (
                "Memory",
                f"{size(self.total_bytes)} a device: {size(self.argument_bytes)} of arguments, "
                f"{size(self.output_bytes)} of results, {size(self.temp_bytes)} of "
                f"temporaries.{room}",
            ),
            ("Traffic", traffic),
            ("Compiler", f"{self._trust} {self._note}".rstrip()),
        ]

    @property
    def _trust(self) -> str:
        if self.compiler == CUDA:
            return (
                f"XLA's CUDA compiler, for the {self._target}. Argument bytes are exact. "
                "Temporaries and collectives are its own, after optimisation; on hardware, "
                "autotuning and communication buffers can add memory."
            )
        advice = " The cuda-compiler extra comes closer for GPUs."
        for_gpus = self.hardware and self.hardware._platform == "gpu" and not self._note
        return (
            "XLA's CPU compiler. Argument bytes are exact. Temporaries are rough, and can be "
            "three times a GPU's. Collectives are read straight after partitioning, before an "
            "accelerator's compiler would merge some." + advice * bool(for_gpus)
        )

    def _memory_findings(self) -> list[Finding]:
        if self.hardware is None or self.fits:
            return []
        if state := memory.state_findings(self.placement, self.hardware):
            return state
        what = (
            f"The step takes {size(self.total_bytes)} a device, of which {size(self.temp_bytes)} "
            f"are temporaries and {size(self.output_bytes)} results"
        )
        fix = (
            "give each device less of the batch. If the step does not yet, hold activations to the "
            "batch's axes with jax.lax.with_sharding_constraint, and wrap layers in jax.checkpoint."
        )
        if self.total_bytes - self.output_bytes <= self.hardware.memory_bytes:
            fix = "let the results reuse the state's memory: pass donate_argnums, here and to jit."
        held = self.argument_bytes + self.output_bytes
        is_sure = self.compiler == CUDA or held > self.hardware.memory_bytes
        return [memory.over_memory(what, self.hardware, fix, "error" if is_sure else "warning")]

    def _gaps(self) -> Iterator[Finding]:
        if open_ended := [c for c in self.collectives if c.count is None]:
            where = listed(list(dict.fromkeys(f"{c.kind} at {c.source}" for c in open_ended)))
            message = (
                f"The count is unknown for {where}: a loop or a branch depends on the data. "
                "Totals take each such collective once."
            )
            fix = "for a full count, use lax.scan, or a fori_loop with fixed bounds."
            yield Finding("partly-checked", "note", (), message, fix)
        if self.unread:
            message = f"Left out of the traffic, since it could not be read: {listed(self.unread)}."
            fix = "allow for it by hand. The memory figures are not affected."
            yield Finding("partly-checked", "note", (), message, fix)

    def __repr__(self) -> str:
        lines = [f"{name}: {fact}" for name, fact in self._facts()]
        for (kind, axes), group in self._grouped(lambda c: (c.kind, c.axes)).items():
            lines.append(f"  {kind} over {', '.join(axes)}: {self._summary(group)}")
        return "\n\n".join(["\n".join(lines), *map(str, self.findings)])
