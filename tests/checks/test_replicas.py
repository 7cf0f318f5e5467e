import json
import os
import socket

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxviz as jv
from tests.helpers import mesh_of, output_of, put, python

MESH = mesh_of()


def codes(report):
    return [(finding.code, *finding.paths) for finding in report.findings]


@given(st.integers(0, 7), st.sampled_from([(), ("data",), ("model",), ("data", "model")]))
def test_a_bad_replica_is_named(victim, spec):
    good = put((4, 2), *spec)
    shards = [shard.data + (shard.device.id == victim) for shard in good.addressable_shards]
    bad = jax.make_array_from_single_device_arrays(good.shape, good.sharding, shards)
    report = jv.check_replicas({"good": good, "bad": bad})
    assert codes(report) == [("partly-checked",) if len(spec) == 2 else ("replicas-differ", "bad")]
    assert len(spec) == 2 or f"cpu:{victim}" in report.findings[0].message
    assert spec or str(report).count("cpu:") == 1


def test_nans_and_keys_replicate_faithfully():
    tree = jv.Plan("8").place(
        {"nan": np.array([np.nan]), "key": jax.random.key(0), "f": jax.nn.relu}
    )
    with jax.set_mesh(MESH):
        assert not jv.check_replicas(tree).findings


@pytest.mark.parametrize("tree", [{}, {"w": np.ones(4)}, {"lr": 0.1, "model": object()}])
def test_a_tree_with_nothing_on_a_device_is_not_ok(tree):
    assert codes(jv.check_replicas(tree))[0] == ("nothing-checked",)


def test_one_process_may_ask_for_all():
    assert not jv.check_replicas(put((4,)), across_processes=True).findings


TASK = """
import functools, json, sys
import jax, numpy as np, psutil
from jax.experimental import multihost_utils
from jaxlib import _jax, xla_client
import jaxviz as jv

rank, address = int(sys.argv[1]), sys.argv[2]
# Gloo listens where the host's name leads, and JAX has no option for that.
on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
_jax.make_gloo_tcp_collectives = xla_client._xla.make_gloo_tcp_collectives = on_loopback
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
answers = {"devices": [f"cpu:{device.id}" for device in jax.devices()]}

def made(values, *spec, spoiled=None):
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    shards = [
        jax.device_put(values[index] + (device == spoiled), device)
        for device, index in sharding.addressable_devices_indices_map(values.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(values.shape, sharding, shards)

def record(name, tree, **options):
    try:
        findings = jv.check_replicas(tree, **options).findings
        answers[name] = [[f.code, list(f.paths), f.message, f.fix] for f in findings]
    except ValueError as error:
        answers[name] = str(error)

drawn, same = (np.random.default_rng(seed).random((4, 4), "float32") for seed in (rank, 7))
healthy = {
    "batch": made(drawn, "data"),
    "w": made(same, None, "model"),
    "key": jax.jit(jax.random.key, out_shardings=jax.NamedSharding(mesh, jax.P()))(0),
}
if rank == 1:
    record("alone", {"head": made(drawn), "batch": made(drawn, ("data", "model"))})
with jax.set_mesh(mesh):
    record("healthy", healthy, across_processes=True)
record("drawn", healthy | {"head": made(drawn)}, across_processes=True)
fixed = made(multihost_utils.broadcast_one_to_all(drawn))
record("fixed", healthy | {"head": fixed}, across_processes=True)
record("one copy", {"w": made(same, spoiled=jax.devices()[3])}, across_processes=True)
record("own", {"w": made(same), "step": jax.numpy.array(rank)}, across_processes=True)
def pmapped(values):
    return {"params": jax.pmap(lambda x: x)(np.stack([values] * 2))}
record("pmap drawn", pmapped(drawn), across_processes=True)
record("pmap alone", pmapped(drawn))
shared = pmapped(multihost_utils.broadcast_one_to_all(drawn))
record("pmap fixed", shared, across_processes=True)
record("other trees", {"w": [made(same)] * (rank + 1)}, across_processes=True)
sockets = psutil.Process().net_connections()
answers["listening"] = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
jax.distributed.shutdown()
open(sys.argv[3], "w").write(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """What each of two real processes found, with two CPU devices each."""
    files = [tmp_path_factory.mktemp("process") / "answers.json" for _ in range(2)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    no_proxy = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    tasks = [python(TASK, rank, address, file, **no_proxy) for rank, file in enumerate(files)]
    try:
        for task in tasks:
            output_of(task)
    finally:
        for task in tasks:
            task.kill()
    return [json.loads(file.read_text()) for file in files]


@pytest.mark.slow
class TestTwoProcesses:
    def test_they_listen_on_loopback_alone(self, answers):
        addresses = {ip.removeprefix("::ffff:") for one in answers for ip in one["listening"]}
        assert addresses == {"127.0.0.1"}

    def test_a_call_by_one_returns_and_names_the_option(self, answers):
        [(code, paths, _, fix)] = answers[1]["alone"]
        assert (code, paths) == ("partly-checked", ["head"])
        assert "across_processes=True" in fix

    def test_weights_that_each_drew_differ_in_both(self, answers):
        assert answers[0]["drawn"] == answers[1]["drawn"]
        [(code, paths, message, fix)] = answers[0]["drawn"]
        assert (code, paths) == ("replicas-differ", ["head"])
        assert "(process 0) against" in message
        assert "broadcast_one_to_all" in fix
        for one in answers:
            assert one["healthy"] == one["fixed"] == []

    def test_one_bad_copy_is_named_in_the_other_process(self, answers):
        [(_, _, message, fix)] = answers[0]["one copy"]
        assert f"The copy on {answers[0]['devices'][3]} (process 1) differs" in message
        assert "check_transfers" in fix

    def test_pmap_state_is_compared_with_the_other_process(self, answers):
        for one in answers:
            [(code, paths, _, fix)] = one["pmap drawn"]
            assert (code, paths) == ("replicas-differ", ["params"])
            assert "broadcast_one_to_all" in fix
            assert one["pmap fixed"] == []
            assert "across_processes=True" in one["pmap alone"][0][3]

    def test_what_cannot_be_compared_is_said(self, answers):
        for one in answers:
            assert [finding[:2] for finding in one["own"]] == [["partly-checked", ["step"]]]
            assert "Pass the same tree" in one["other trees"]


def test_a_ref_is_read():
    good = put((4,))
    shards = [shard.data + (shard.device.id == 3) for shard in good.addressable_shards]
    bad = jax.make_array_from_single_device_arrays(good.shape, good.sharding, shards)
    report = jv.check_replicas({"good": jax.new_ref(good), "bad": jax.new_ref(bad)})
    assert codes(report) == [("replicas-differ", "bad")]
