"""What the Step and Compare tabs share: work in the background that can be stopped."""

import threading
from collections.abc import Callable

import ipywidgets as w

from jaxviz.compiler.stopping import Stopped
from jaxviz.figures import cards
from jaxviz.widgets.controls import Controller, Panel, named, reveal_if


class CompileTab(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.forecast = controller.forecast
        self.worker: threading.Thread | None = None
        self.stopping = threading.Event()
        self.stop = self.button("stop", "Stop", self.stopping.set)
        self.progress = named(w.HTML(), "progress")

    def close(self) -> None:
        self.stopping.set()

    def show_progress(self, start: w.Button, is_outdated: bool, otherwise: str) -> None:
        """`start` is the button that would renew an outdated result."""
        reveal_if(self.stop, self.worker is not None)
        if self.worker is None and is_outdated:
            warning = f"Outdated: something has changed. Press {start.description} again."
            self.progress.value = cards.notice(warning, "warning")
        elif self.worker is None:
            self.report(otherwise)

    def report(self, progress: str) -> None:
        self.progress.value = cards.notice(progress, "plain")

    def in_background(self, work: Callable[[], object]) -> None:
        """Compiling takes seconds to minutes, during which the plan can still be edited."""

        def run() -> None:
            failure = None
            try:
                work()
            except Stopped:
                pass
            except Exception as error:
                failure = error
            with self.controller.acting(), self.controller.reporting():
                self.worker = None
                if failure:
                    raise failure

        if self.worker is None:
            self.stopping.clear()
            self.report("Compiling…")
            self.worker = threading.Thread(target=run, daemon=True)
            self.worker.start()
