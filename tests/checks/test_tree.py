import contextlib
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.figures.reading import alerts
from tests.helpers import mesh_of, put, struct
from tests.widgets.driver import Driver

DEVICES = jax.devices()


def verdict(tree):
    findings = jv.check(tree).findings
    return [(f.code, f.severity, *f.paths) for f in findings if f.severity != "note"]


def sharded(*shape_and_spec):
    shape, *spec = shape_and_spec
    return struct(*shape, sharding=NamedSharding(mesh_of(), P(*spec)))


def parameters():
    layer = {"kernel": np.ones((128, 256), "float32"), "bias": np.ones(256, "float32")}
    return {"a": layer, "b": jax.tree.map(np.copy, layer), "out": {"bias": np.ones(1, "float32")}}


OPTIMIZERS = {
    **{
        name: getattr(optax, name)(0.1)
        for name in ["adamw", "adafactor", "lamb", "lion", "novograd", "sm3", "adagrad"]
    },
    "momentum": optax.chain(
        optax.clip_by_global_norm(1), optax.sgd(optax.linear_schedule(1, 0, 9), 0.9)
    ),
    "accumulating": optax.MultiSteps(optax.inject_hyperparams(optax.adam)(0.1), 2),
    "muon": optax.contrib.muon(0.1),
    "lbfgs": optax.lbfgs(),
}


@pytest.mark.parametrize("preset", ["data parallel", "fsdp", "tensor parallel"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_healthy_states_are_ok(name, preset):
    params = jv.Plan.preset(preset, parameters(), 8).place(parameters())
    state = (params, OPTIMIZERS[name].init(params), 0, jax.random.key(0))
    assert jv.check(state).ok, jv.check(state)
    assert not alerts(jv.device_map(state))


@pytest.mark.parametrize("preset", ["data parallel", "fsdp", "tensor parallel", "fsdp + tp"])
@pytest.mark.parametrize("name", ["gpt-2", "mixtral-8x7b"])
def test_large_healthy_models_are_ok(name, preset):
    model = jv.inspect(jv.example(name, optimizer=False))
    found = verdict(jv.Plan.preset(preset, model, 8).preview(model))
    # GPT-2's vocabulary must be padded before a model axis divides it.
    is_unpadded = (name, preset) == ("gpt-2", "tensor parallel")
    assert found == ([("large-replicated", "warning", "tokens/embedding")] if is_unpadded else [])


PLACES = [
    lambda: jnp.ones(8),
    lambda: np.ones(8),
    lambda: put((8,), "data"),
    lambda: put((8,), "x", mesh=mesh_of({"x": 8})),
    lambda: put((8,), mesh=mesh_of(devices=DEVICES[::-1])),
    lambda: put((8,), mesh=mesh_of({"x": 2})),
    lambda: jax.device_put(np.ones(8), DEVICES[0]),
    lambda: jax.device_put(np.ones(8), DEVICES[1]),
]


@given(st.lists(st.sampled_from(PLACES), min_size=1, max_size=3))
def test_an_error_exactly_when_jax_raises(makers):
    tree = [make() for make in makers]
    try:
        jax.jit(sum)(tree)
        raised = False
    except ValueError:
        raised = True
    assert any(f.severity == "error" for f in jv.check(tree).findings) == raised


def test_the_reported_conv_split():
    key, x = jax.device_put((jax.random.key(0), np.ones((1, 4, 4, 2))), DEVICES[1])
    variables = nn.Conv(4, (3, 3)).init(key, x)
    assert verdict(variables) == [("mixed-devices", "warning", "params/bias")]
    assert alerts(jv.device_map(variables)) == ["params/bias"]
    assert "mixed-devices" in Driver(variables).findings
    assert jv.check(jax.device_put(variables, DEVICES[1])).ok


def test_the_minority_is_named_and_layers_fold():
    stray = lambda: jax.device_put(np.ones(8), DEVICES[2])  # noqa: E731
    tree = [{"w": put((8,), "data"), "v": put((8,)), "b": stray()} for _ in range(3)]
    [finding] = jv.check(tree).findings
    assert (finding.code, finding.severity, finding.paths) == (
        "mixed-devices",
        "error",
        ("0/b", "1/b", "2/b"),
    )
    assert "*/b (3 leaves)" in str(finding)
    assert "cpu:2" in finding.message


def test_a_restore_onto_an_unsharded_target():
    tree = {"restored": [jnp.ones(8) * n for n in range(3)], "fresh": put((8,), "data")}
    assert verdict(tree) == [("mixed-devices", "warning", "restored/0", "restored/1", "restored/2")]


def test_a_forgotten_optimizer_does_not_outvote_its_model():
    params = {"w": put((8, 8), "data")}
    left = jax.device_put(optax.adam(0.1).init(params), DEVICES[0])
    assert all(path.startswith("1/") for f in jv.check((params, left)).findings for path in f.paths)


def test_device_order():
    tree = {"a": put((8,)), "b": put((8,)), "c": put((8,), mesh=mesh_of(devices=DEVICES[::-1]))}
    assert verdict(tree) == [("device-order", "error", "c")]


@pytest.mark.parametrize("mesh", [None, mesh_of()])
def test_an_optimizer_initialised_under_jit(mesh, tmp_path):
    params = {"w": put((64, 8), "data", "model")}
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        state = (params, jax.jit(optax.adamw(1e-3).init)(params))
    assert verdict(state) == [("optimizer-mismatch", "warning", "1/0/mu/w", "1/0/nu/w")]
    finding = jv.check(state).findings[0]
    assert "0/w is P('data', 'model')" in finding.message
    assert "3.5 KiB" in finding.message
    jv.inspect(state).save(tmp_path / "state.json")
    assert jv.check(jv.load(tmp_path / "state.json")) == jv.check(state)


def test_sharding_only_the_moments_or_the_batch_is_no_mistake():
    params = {"a": sharded((1024, 1024)), "b": sharded((1024, 1024))}
    moments = {"mu": dict.fromkeys("ab", sharded((1024, 1024), "data"))}
    batch = [sharded((64, 1024), "data")] * 3
    assert jv.check({"params": params, "opt_state": moments, "data": batch}).ok


def test_a_layer_called_mu_is_not_optimizer_state():
    assert jv.check({"mu": {"w": put((8, 8))}, "logvar": {"w": put((8, 8), "data")}}).ok


def test_a_table_that_a_constraint_replicated():
    constrain = jax.jit(
        lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh_of(), P("data")))
    )
    tree = {"table": constrain(np.ones((50257, 8), "float32")), "w": put((64, 64), "data")}
    assert verdict(tree) == [("large-replicated", "warning", "table")]
    assert "P(None, 'data')" in jv.check(tree).findings[0].fix


def test_one_replicated_layer_among_sharded_ones():
    layers = [
        {
            "q": sharded((512, 512), "data"),
            "up": sharded((512, 2048), "data"),
            "down": sharded((2048, 512), "data"),
        }
        for _ in range(4)
    ]
    layers[2]["q"] = sharded((512, 512))
    assert verdict({"layers": layers}) == [("large-replicated", "warning", "layers/2/q")]


def annotated(rngs):
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    return nnx.Linear(128, 128, use_bias=False, kernel_init=init, rngs=rngs)


def test_annotations_that_no_longer_match():
    with jax.set_mesh(mesh_of()):
        model = annotated(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        keys = jax.random.split(jax.random.key(0), 3)
        stacked = nnx.vmap(lambda key: annotated(nnx.Rngs(key)))(keys)
    assert jv.check((model, optimizer)).ok
    assert verdict(stacked) == [("annotation-mismatch", "warning", "kernel")]
    nnx.update(model, {"kernel": jnp.ones((128, 128))})
    assert verdict(model) == [("annotation-mismatch", "warning", "kernel")]


def test_logical_or_unapplied_linen_annotations_are_fine():
    assert jv.check(nn.Partitioned(put((8, 8), "data"), ("embed", "mlp"))).ok
    assert jv.check(nn.Partitioned(jnp.ones((8, 8)), ("data", None))).ok


def test_deleted_aliased_and_invalid_leaves():
    donated, twice = put((8,)), put((8,))
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    report = jv.check({"old": donated, "a": twice, "b": twice, "bad": sharded((3,), "data")})
    assert [(f.code, f.severity, f.paths) for f in report.findings] == [
        ("indivisible", "error", ("bad",)),
        ("deleted", "error", ("old",)),
        ("aliased", "note", ("a", "b")),
    ]


def on(device, *shape):
    return jax.device_put(np.ones(shape, "float32"), DEVICES[device])


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("layers", [1, 2])
def test_the_tree_belongs_with_its_weights(layers, stack):
    kernels = [on(1, *stack, 32, 32) for _ in range(layers + len(stack))]
    tree = {"kernels": kernels, "biases": [on(0, *stack, 32) for _ in range(6)]}
    assert verdict(tree) == [("mixed-devices", "error", *(f"biases/{n}" for n in range(6)))]


def test_one_large_table_or_batch_does_not_outvote_the_layers():
    layers = [put((8, 8), "data") for _ in range(2)]
    assert verdict((layers, on(0, 999, 8))) == [("mixed-devices", "error", "1")]
    tree = {"w": layers[0], "batch": [on(0, 999, 8), on(0, 999, 8)]}
    assert verdict(tree) == [("mixed-devices", "error", "batch/0", "batch/1")]


def test_a_committed_bias_that_draws_the_weights_after_it():
    tree = {"kernel": jnp.ones((8, 8)), "bias": on(1, 8)}
    assert jax.jit(lambda t: t["kernel"] @ t["bias"])(tree).devices() == {DEVICES[1]}
    assert verdict(tree) == [("mixed-devices", "warning", "bias")]
    assert not jv.check(tree | {"bias": on(0, 8)}).findings


@st.composite
def meshes_of_four(draw):
    sizes = draw(st.sampled_from([{"a": 2, "b": 2}, {"a": 4, "b": 1}, {"b": 4}]))
    kinds = [draw(st.sampled_from([AxisType.Auto, AxisType.Explicit])) for _ in sizes]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), tuple(kinds), devices=DEVICES[:4])


@given(st.lists(st.tuples(meshes_of_four(), st.sampled_from([None, "b"])), min_size=2, max_size=3))
def test_axis_types_are_an_error_exactly_when_jax_raises(places):
    def raises(tree):
        try:
            jax.jit(lambda tree: sum(leaf.sum() for leaf in tree)).lower(tree)
        except ValueError:
            return True
        return False

    tree = [put((4,), axis, mesh=mesh) for mesh, axis in places]
    findings = jv.check(tree).findings
    # A sum of two Auto meshes has no mesh of its own, and so hides a clash with a third.
    clashes = any(raises(list(pair)) for pair in itertools.combinations(tree, 2))
    assert {finding.code for finding in findings} == ({"axis-types"} if clashes else set())
    blamed = {int(path) for finding in findings for path in finding.paths}
    mesh = next(leaf.sharding.mesh for n, leaf in enumerate(tree) if n not in blamed)
    for n in blamed:
        tree[n] = jax.device_put(tree[n], NamedSharding(mesh, tree[n].sharding.spec))
    assert not raises(tree)
    assert not jv.check(tree).findings


def test_axis_types_leave_other_devices_and_uncommitted_leaves_to_mixed_devices():
    explicit = mesh_of(kind=AxisType.Explicit)
    tree = {"w": put((8, 8), mesh=explicit), "b": put((8,), mesh=mesh_of({"x": 2}))}
    assert verdict(tree | {"step": jnp.zeros(())}) == [("mixed-devices", "error", "b")]


def experts_and_router(experts):
    layer = {
        "router": sharded((2048, 128)),
        "up": struct(experts, 2048, 768, dtype="int8", sharding=sharded((8,), "data").sharding),
        "scales": [sharded((128, 768), "data")] * 3,
    }
    return {"layers": [layer] * 4}


def test_a_replicated_router_is_a_warning_only_where_its_waste_matters():
    assert not jv.check(experts_and_router(128)).findings
    report = jv.check(experts_and_router(8))
    assert "wastes 3 MiB of each device's 17.1 MiB" in report.findings[0].message
    assert not report.ok
    report.ignoring("large-replicated", "router").raise_if_failed()


@pytest.mark.parametrize("blocks", [1, 20])
def test_a_moment_is_matched_to_a_head_that_is_named_like_every_block(blocks):
    def model(head):
        body = {f"Block_{n}": {"Dense_0": sharded((64, 64), "data")} for n in range(blocks)}
        return body | {"Dense_0": head}

    params = model(sharded((64, 64), "data"))
    assert verdict({"params": params, "opt": {"mu": params}}) == []
    assert verdict({"params": params, "opt": {"mu": model(sharded((64, 64)))}}) == [
        ("optimizer-mismatch", "warning", "opt/mu/Dense_0")
    ]


def test_small_wastes_add_up_and_moments_count():
    def state(*widths):
        params = {f"w{width}": sharded((1024, width)) for width in widths}
        return params | {"big": sharded((1024, 2**15), "data"), "s": [sharded((8, 8), "data")] * 4}

    assert verdict({"params": state(300)}) == []
    assert verdict({"params": state(300, 400)}) == [("large-replicated", "warning", "params/w400")]
    assert verdict({"params": state(300), "opt": {"mu": state(300)}}) == []
    with_moments = {"params": state(700), "opt": {"mu": state(700), "nu": state(700)}}
    assert verdict(with_moments) == [("large-replicated", "warning", "params/w700")]


def test_one_cheap_replicated_layer_is_a_note():
    layers = [sharded((512, 512), "data")] * 99 + [sharded((512, 512))]
    [finding] = jv.check({"layers": layers}).findings
    assert (finding.severity, finding.paths) == ("note", ("layers/99",))


@dataclasses.dataclass
class Plain:
    w: object


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (dict, "The tree is empty"),
        (lambda: None, "The tree is empty"),
        (lambda: "checkpoints/100", "holds only: str"),
        (lambda: nn.Dense(4), "holds only: Dense"),
        (lambda: Plain(put((8,))), "register_dataclass"),
        (lambda: jax.jit(abs).lower(1.0), "jv.dry_run"),
        (lambda: jax.jit(abs).lower(1.0).compile(), "jv.dry_run"),
    ],
)
def test_a_tree_without_arrays_is_not_ok(make, advice):
    specs = lambda tree: jv.check_specs(tree, None, {})  # noqa: E731
    for check in (jv.check, jv.check_replicas, specs, jv.Plan("data=8").check):
        report = check(make())
        assert [(f.code, f.severity) for f in report.findings] == [("nothing-checked", "warning")]
        assert advice in str(report)


@pytest.mark.parametrize(
    ("tree", "paths"),
    [
        ({"w": put((8,)), "hidden": Plain(put((8,))), "name": "run", "f": jnp.tanh}, ("hidden",)),
        ({"w": np.ones(8)}, ()),
        ({"w": struct(8)}, ()),
    ],
)
def test_what_could_not_be_judged_is_said(tree, paths):
    [finding] = jv.check(tree).findings
    assert (finding.code, finding.severity, finding.paths) == ("partly-checked", "note", paths)
