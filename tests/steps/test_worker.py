"""Whatever XLA does in the worker, the user's process goes on as it was."""

import os
import signal
import threading
import time
from contextlib import suppress

import jax
import jax.numpy as jnp
import psutil
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.steps import worker
from jaxviz.steps.dry_run import compile_step
from jaxviz.steps.stopping import Stopped
from tests.helpers import python, struct
from tests.steps.helpers import bf16, seen

PLAN = jv.Plan("data=8", {"*": "data"})
SUM = jv.Step(jnp.sum, struct(64))


def next_worker():
    """The process that the next dry run will use."""
    with worker.borrowed() as borrowed:
        return psutil.Process(borrowed.process.pid)


@pytest.mark.slow
def test_an_abort_becomes_an_exception_with_the_reason(monkeypatch, tmp_path):
    logits = bf16(2**24, 128256)
    with pytest.raises(RuntimeError, match="overflow in static"):  # Not all versions abort.
        jv.dry_run(lambda a, b: (a[:, None] * b).sum(), logits, logits, plan=PLAN)
    # The next worker starts under flags that a job sets for a dump of its own.
    flags = f"--xla_dump_to='{tmp_path}/a b' --xla_dump_hlo_module_re=train --xla_dump_hlo_as_proto"
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert seen(jv.dry_run(SUM, plan=PLAN)) == [("all-reduce", ("data",), 4, 1)]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_flags_that_are_set_later_reach_the_compiler(monkeypatch):
    jv.dry_run(SUM, plan=PLAN)
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag")
    with pytest.raises(RuntimeError, match=r"xla_no_such_flag.* nothing here is lost"):
        jv.dry_run(SUM, plan=PLAN)


def test_a_bf16_psum_over_some_axes_compiles(dry_run):
    specs = {"in_specs": P("data"), "out_specs": P(), "axis_names": {"data"}}
    total = jax.shard_map(lambda x: lax.psum(x, "data"), **specs)
    plan = jv.Plan("data=4, model=2", {"*": P("data", "model")})
    assert seen(dry_run(total, bf16(64, 64), plan=plan)) == [("all-reduce", ("data",), 1024, 1)]


def test_the_worker_stays_warm_opens_no_socket_and_changes_nothing_here(dry_run, capfd):
    process, config = next_worker(), dict(jax.config.values)
    stderr = os.fstat(2).st_ino
    run = dry_run(lambda x: lax.optimization_barrier(jnp.sin(x)).max(), struct(2**38), plan=PLAN)
    assert run.temp_bytes > 100e9  # The CUDA compiler logs complaints about such a step.
    assert next_worker() == process
    assert not process.net_connections("all")
    assert (jax.config.values, os.fstat(2).st_ino) == (config, stderr)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("error", [Stopped, KeyboardInterrupt])
def test_stop_and_ctrl_c_end_a_compile_that_would_never_finish(error, monkeypatch, request):
    # A process that was started in the background ignores Ctrl+C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    process, stop, check = next_worker(), threading.Event(), worker.stopping.check
    process.suspend()

    def interrupt_once_busy(event):
        if any(w.is_busy for w in worker._WORKERS):
            stop.set() if error is Stopped else signal.raise_signal(signal.SIGINT)
        check(event)

    monkeypatch.setattr(worker.stopping, "check", interrupt_once_busy)
    with pytest.raises(error):
        compile_step(SUM, PLAN, None, "cpu", stop)
    assert not process.is_running()


@pytest.mark.slow
def test_a_plain_script_needs_no_guard_and_its_worker_dies_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import jax, jaxviz as jv, psutil, time
print("started", flush=True)
jv.dry_run(jax.numpy.sum, jax.ShapeDtypeStruct((8,), "float32"), plan=jv.Plan("data=8"))
print("worker", psutil.Process().children()[0].pid, flush=True)
time.sleep(600)
""")
    with python("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", script) as p:
        try:
            lines = [p.stdout.readline(), p.stdout.readline()]
            assert lines[0] == "started\n"
            orphan = psutil.Process(int(lines[1].removeprefix("worker ")))
        finally:
            p.kill()
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while orphan.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
