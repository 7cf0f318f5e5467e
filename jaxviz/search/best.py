"""`jv.search`: the fastest plan that fits, from a few compiles that arithmetic chooses."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from jaxviz import limits
from jaxviz.compiler.dry_run import as_compiler, compile_step
from jaxviz.compiler.dump import TemporaryFolderError
from jaxviz.compiler.step import Step
from jaxviz.compiler.stopping import Stopped
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.placement.shapes import Shape
from jaxviz.search import ranking
from jaxviz.search.chooser import Chooser
from jaxviz.search.results import Candidate, Search
from jaxviz.search.shapes import as_devices
from jaxviz.search.space import Space
from jaxviz.search.trials import Trial
from jaxviz.text import count, size

COMPILES = 8
_MOST_FAILURES = 16
_MOST_GROWTH = 1024  # Times the devices that were asked for.
_REPEATS = "Not compiled. Its axes do not divide the heads or a microbatch, so work would repeat."

Progress = Callable[[Search, str], object]


def search(
    step: Step,
    *,
    devices: int | None = None,
    hardware: HardwareLike = "h100",
    fixed: Mapping[str, Any] | None = None,
    compiler: str | None = None,
    compiles: int = COMPILES,
) -> Search:
    """Find the fastest mesh and rules with which a step fits.

    For a training step, remat and accumulation are chosen too. Arithmetic picks the few plans
    that are compiled. An interrupt keeps the best so far.

    Args:
        step: A `Step`, such as `jv.training_step` makes.
        devices: How many devices to plan for. By default, one slice such as "v5p-128".
        hardware: A preset's name or a `Hardware`.
        fixed: What not to choose: sizes by axis, such as `{"tensor": 1}`, and for a training
            step "remat" and "accumulation".
        compiler: As for `jv.dry_run`.
        compiles: The most plans to compile.

    Returns:
        A sweep whose `candidates` were all compiled, the best first. If none fits, `best` is
        None, the closest comes first, and `enough` is a plan that fits on more devices.

    Example:
        >>> def step(w, x):
        ...     return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
        >>> w, x = (jax.ShapeDtypeStruct((n, 1024), "bfloat16") for n in (1024, 2**20))
        >>> found = jv.search(jv.Step(step, w, x), devices=8, compiles=1)
        >>> found.best.plan.preview({"w": w, "x": x})["x"].shard_shape
        (131072, 1024)
    """
    with tqdm(desc="Searching", bar_format="{desc} [{elapsed}]", leave=False) as bar:

        def progress(_: Search, line: str) -> None:
            bar.set_description_str(line)

        return run_search(step, devices, hardware, compiler, progress, None, fixed, compiles)


def run_search(
    step: Step,
    devices: int | None,
    hardware: HardwareLike,
    compiler: str | None,
    progress: Progress,
    stop: threading.Event | None = None,
    fixed: Mapping[str, Any] | None = None,
    compiles: int = COMPILES,
) -> Search:
    """As `search`. Between compiles, `progress` gets the result so far and a line of text.

    Setting `stop` from another thread ends the search, as an interrupt does.
    """
    if not isinstance(step, Step):
        raise TypeError(
            f"A search needs a step, not a {type(step).__name__}. Pass "
            "jv.Step(fn, state, batch), or jv.training_step('llama-3-8b')."
        )
    if (known := as_hardware(hardware)) is None:
        raise ValueError("A search needs hardware to fit. Name one, such as hardware='h100'.")
    if devices is None:
        if not known.slice_shape:
            raise TypeError("Give devices=, or name a slice, as in hardware='v5p-128'.")
        devices = math.prod(known.slice_shape)
    limits.require_positive(compiles, "compiles")
    searcher = _Searcher(
        as_devices(devices), known, as_compiler(compiler), progress, stop, compiles
    )
    with suppress(KeyboardInterrupt, Stopped):
        searcher.run(step, fixed)
    return searcher.found


class _Searcher:
    """`found` is always a whole result, so that an interrupt can come at any time."""

    def __init__(
        self,
        devices: int,
        hardware: Hardware,
        compiler: str | None,
        progress: Progress,
        stop: threading.Event | None,
        compiles: int,
    ) -> None:
        self.devices, self.hardware, self.compiler = devices, hardware, compiler
        self.progress, self.stop, self.compiles = progress, stop, compiles
        self.found = Search((), (), hardware, (), devices, (), is_complete=False)
        self.compiled = 0
        self.failures: dict[Shape, Exception] = {}

    def run(self, step: Step, fixed: Mapping[str, Any] | None) -> None:
        self.progress(self.found, "Working out which plans to compile")
        space = Space(step, self.devices, self.hardware, fixed, self.stop)
        chooser = space.chooser(self.devices)
        self.found = replace(self.found, axes=space.axes.names, considered=len(chooser.untried))
        while self._may_compile() and (trial := chooser.take()):
            if candidate := self._compile(space, chooser, trial):
                self.found = replace(
                    self.found, candidates=ranking.ranked([*self.found.candidates, candidate])
                )
        if not self.found.candidates:
            raise next(iter(self.failures.values()))
        self.found = replace(self.found, rejections=self._rejections(space, chooser))
        if self.found.best is None:
            self._grow(space, chooser)
        self.found = replace(self.found, is_complete=True)
        self.progress(self.found, f"Compiled {count(self.compiled, 'plan')}.")

    def _may_compile(self) -> bool:
        return self.compiled < self.compiles and len(self.failures) < _MOST_FAILURES

    def _compile(self, space: Space, chooser: Chooser, trial: Trial) -> Candidate | None:
        step = space.step_for(trial)
        held = trial.layout.argument_bytes
        candidate = Candidate(trial.plan, held, None, None, step, trial.options, trial.remark)
        line = f"Compiling {self.compiled + 1} of at most {self.compiles}: {candidate.label}"
        self.progress(self.found, line)
        try:
            run = compile_step(step, candidate.plan, self.hardware, self.compiler, self.stop)
        except (Stopped, TemporaryFolderError):  # No fault of this shape, which might be the best.
            raise
        except Exception as error:  # A step may suit one shape and not another.
            self.failures.setdefault(candidate.shape, error)
            chooser.drop(candidate.shape)
            return None
        self.compiled += 1
        space.learn(chooser, trial, run)
        return replace(candidate, max_bytes=run.argument_bytes, fits=run.fits, run=run)

    def _rejections(self, space: Space, chooser: Chooser) -> tuple[tuple[Shape, str], ...]:
        reasons = dict.fromkeys(space.shapes(self.devices), _REPEATS) | _passed_over(chooser)
        reasons |= {shape: ranking.failure(error) for shape, error in self.failures.items()}
        compiled = {candidate.shape for candidate in self.found.candidates}
        return tuple(item for item in reasons.items() if item[0] not in compiled)

    def _grow(self, space: Space, chooser: Chooser) -> None:
        """Find the fewest devices, of those that `_more_devices` lists, that hold the step."""
        most = self.devices
        for most in _more_devices(self.devices, space.fixed_devices):
            if space.placement.whole_bytes > most * self.hardware.memory_bytes:
                continue
            larger = space.chooser(most, chooser.outcomes)
            while trial := larger.take_if_it_fits():
                if not self._may_compile():
                    words = f"{most:,} devices may do, by arithmetic alone. Search on that many."
                    self.found = replace(self.found, shortfall=words)
                    return
                candidate = self._compile(space, larger, trial)
                if candidate and candidate.fits is not False:
                    words = (
                        f"{most:,} devices would do: {candidate.label} was compiled, and takes "
                        f"{size(candidate.total_bytes)} a device."
                    )
                    self.found = replace(self.found, enough=candidate, shortfall=words)
                    return
        words = (
            f"By arithmetic, even {most:,} devices would not do, since too much of the step stays "
            "whole on each. Use shorter or fewer sequences, more remat, or larger devices."
        )
        self.found = replace(self.found, shortfall=words)


def _passed_over(chooser: Chooser) -> dict[Shape, str]:
    """What arithmetic says of each shape that still has a trial."""
    fastest = min((x.found.seconds for x in chooser.outcomes if x.fits), default=0)
    guesses = defaultdict(list)
    for trial in chooser.untried:
        guesses[trial.layout.shape].append(chooser.corrected(trial))
    reasons = {}
    for shape, own in guesses.items():
        times = [guess.seconds for guess in own if guess.total_bytes <= chooser.capacity]
        if not times:
            least = min(guess.total_bytes for guess in own)
            verdict = f"it is too large, at about {size(least)} a device"
        elif fastest:
            verdict = f"it takes about {min(times) / fastest:,.2f} times as long as the best"
        else:
            verdict = "it may fit"
        reasons[shape] = f"Not compiled. By arithmetic, {verdict}."
    return reasons


def _more_devices(devices: int, multiple: int) -> Iterator[int]:
    """Doublings of the count, and powers of two."""
    most = min(devices * _MOST_GROWTH, limits.DEVICES)
    counts = {start << n for start in (devices, 1) for n in range(most.bit_length())}
    return (n for n in sorted(counts) if devices < n <= most and n % multiple == 0)
