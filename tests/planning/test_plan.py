import fnmatch
import pickle
from contextlib import nullcontext

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import (
    HOSTILE,
    any_rules,
    any_specs,
    any_trees,
    fitting,
    mesh_of,
    mesh_sizes,
    put,
    real_bytes,
    shapes,
    struct,
    trees_of,
)

MESH = {"data": 4, "model": 2}
PRESETS = ["data parallel", "fsdp", "tensor parallel", "fsdp + tensor parallel"]


def specs(plan, tree):
    return {leaf.path: leaf.spec for leaf in plan.preview(tree)}


def executed(plan, tree=None):
    namespace = {}
    exec(plan.to_code(tree), namespace)
    return namespace


def train_state(tx=None):
    init = nn.with_logical_partitioning(nn.initializers.ones, ("embed", "mlp"))
    model = nn.Dense(256, kernel_init=init)
    params = model.init(jax.random.key(0), jnp.ones((1, 128)))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx or optax.adam(0.1))


def annotated_nnx():
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    with jax.set_mesh(mesh_of()):
        model = nnx.Linear(8, 4, kernel_init=init, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), nnx.Rngs(0)


def equinox_model():
    return eqx.nn.Sequential([eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(0)), eqx.nn.Dropout()])


CONTAINERS = [train_state, annotated_nnx, equinox_model, lambda: jv.example("mlp")]


@given(mesh_sizes, any_rules, any_trees)
def test_a_repaired_plan_passes_and_its_preview_is_what_jax_does(sizes, rules, tree):
    plan = jv.Plan(sizes, rules)
    repaired = plan.repair(tree)
    assert not repaired.check(tree).findings
    assert (repaired == plan) == plan.check(tree).ok == (not repaired.changes)
    preview, placed = repaired.preview(tree), repaired.place(tree)
    assert preview == jv.inspect(placed)
    per_device = {device.id: nbytes for device, nbytes in preview.bytes_per_device.items()}
    assert per_device == real_bytes(jax.tree.leaves(placed))
    for leaf in plan.preview(tree):
        assert leaf.status == "invalid" or leaf.spec == preview[leaf.path].spec
    assert executed(repaired)["shardings"](tree) == repaired.shardings(tree)


@given(mesh_sizes, shapes.filter(len), any_specs)
def test_check_finds_an_error_exactly_when_jax_raises(sizes, shape, spec):
    try:
        jax.device_put(np.ones(shape), NamedSharding(mesh_of(sizes), P(*spec)))
        accepted = True
    except Exception:
        accepted = False
    assert jv.Plan(sizes, {"*": spec}).check(np.ones(shape)).ok == accepted


@given(any_trees, st.lists(st.text("aw0l/*?[]!", min_size=1, max_size=4), unique=True, max_size=4))
def test_the_first_rule_to_match_a_tail_wins(tree, patterns):
    plan = jv.Plan("1", {pattern: P(f"rule{n}") for n, pattern in enumerate(patterns)})
    for leaf in plan.preview(tree):
        parts = leaf.path.split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        hits = [n for n, p in enumerate(patterns) if any(fnmatch.fnmatchcase(t, p) for t in tails)]
        assert leaf.spec == (P(f"rule{hits[0]}") if hits and leaf.shape else P())


@given(st.data(), mesh_sizes)
def test_from_tree_reproduces_any_placement(data, sizes):
    mesh = mesh_of(sizes)
    leaves = fitting(sizes, 3).map(lambda pair: put(pair[0], *pair[1], mesh=mesh))
    tree = data.draw(trees_of(leaves))
    plan = jv.Plan.from_tree(tree)
    assert plan.preview(tree) == jv.inspect(tree)
    assert plan.check(tree).ok


def test_from_tree_is_short_and_says_what_it_cannot_keep():
    layers = [
        {"q": put((8, 8), "data"), "o": put((8, 8), None, "data"), "b": put((8,))}
        for _ in range(40)
    ]
    layers[7]["q"] = put((8, 8), "model")
    layers[9]["b"] = jnp.ones(8)
    plan = jv.Plan.from_tree({"mu": layers, "params": layers})
    assert len(plan.rules) <= 4
    assert plan.rules["o"] == P(None, "data")
    assert "*/9/b" in plan.changes[0] or "mu/9/b" in plan.changes[0]


def test_from_tree_keeps_axis_types_and_follows_annotations():
    explicit = put((8,), "data", mesh=mesh_of(kind=AxisType.Explicit))
    assert set(jv.Plan.from_tree(explicit).axis_types.values()) == {"Explicit"}
    state = train_state()
    assert jv.Plan.from_tree(state).mesh == {"embed": 1, "mlp": 1}
    plan = jv.Plan.from_tree(state, mesh=MESH, logical_axes={"embed": None, "mlp": "model"})
    assert specs(plan, state)["params/kernel"] == P(None, "model")


def test_check_reports_everything_at_once():
    tree = {name: struct(3, 3, 32, 64) for name in ("conv", "typo", "twice")} | {"bias": struct(8)}
    rules = {
        "conv": P(None, "model"),
        "bias": P(None, None),
        "typo": P(None, None, "modle"),
        "twice": P(None, None, "model", "model"),
        "bais": P(),
        "co*": P(),
    }
    report = jv.Plan({"model": 8}, rules).check(tree)
    assert [(f.code, f.severity, f.paths) for f in report.findings] == [
        ("rank", "error", ("bias",)),
        ("indivisible", "error", ("conv",)),
        ("repeated-axis", "error", ("twice",)),
        ("unknown-axis", "error", ("typo",)),
        ("unused-rule", "warning", ()),
        ("unused-rule", "warning", ("conv",)),
    ]
    assert str(report.findings[1]) == (
        "error  indivisible  conv\n"
        "Dimension 1 has size 3, which mesh axis 'model' (8 devices) does not divide.\n"
        "Fix: shard dimension 3 (size 64) instead: P(None, None, None, 'model'). Or pad 3 to 8."
    )
    assert "P(None, None, 'model', None)" in report.findings[3].fix
    assert "did you mean 'bias'" in report.findings[4].fix
    assert "move it above 'conv'" in report.findings[5].fix
    with pytest.raises(AssertionError, match="indivisible"):
        report.raise_if_failed()


def test_a_rule_for_a_subtree_is_told_to_end_in_a_star():
    [finding] = jv.Plan("2", {"attn": P()}).check({"attn": {"q": struct(2)}}).findings
    assert "'attn/*'" in finding.fix


def test_repair_lists_its_changes():
    tree = {"a": {"w": struct(8, 8)}, "b": {"w": struct(8, 3)}, "v": struct(4)}
    repaired = jv.Plan(MESH, {"w": P(None, "data"), "v": P("data", None), "x": P()}).repair(tree)
    assert repaired.changes == (
        "Added 'b/w': P('data', None).",
        "Changed 'v' from P('data', None) to P('data').",
        "Removed 'x', which was left with no leaf.",
    )
    assert repaired.changes[0] in str(repaired)


LOGICAL = ["embed", "mlp", "heads"]
targets = st.sampled_from([None, "data", "model", ("data", "model"), ("model", "data")])
logical_rules = st.lists(st.tuples(st.sampled_from(LOGICAL), targets))
annotations = st.permutations([*LOGICAL, None, None]).map(lambda names: tuple(names[:3]))


@given(logical_rules, annotations)
def test_logical_axes_resolve_as_in_linen(rules, names):
    tree = {"w": nn.Partitioned(struct(8, 8, 8), names)}
    plan = jv.Plan(MESH, logical_axes=rules)
    assert specs(plan, tree)["w"] == nn.logical_to_mesh_axes(names, rules)
    assert executed(plan)["shardings"](tree) == plan.shardings(tree)
    repaired = plan.repair(tree)
    assert repaired.check(tree).ok
    assert specs(repaired, tree) == specs(plan, tree)


def test_silent_replication_of_a_logical_axis_is_a_finding():
    state = train_state()
    [unmapped] = jv.Plan(MESH, logical_axes={"embed": "data"}).check(state).findings
    assert (unmapped.code, unmapped.severity, len(unmapped.paths)) == ("unknown-axis", "warning", 3)
    assert "'mlp'" in unmapped.message
    [clash] = jv.Plan(MESH, logical_axes={"mlp": "model", "embed": "model"}).check(state).findings
    assert clash.code == "repeated-axis"
    assert "the rule 'mlp' → 'model' won" in clash.message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("modle", "model"), (("Data", "model"), ("data", "model")), (("x", "model"), "model")],
)
def test_repair_corrects_a_logical_axis_where_it_stands(typed, meant):
    tree = {"w": nn.Partitioned(struct(8), ("mlp",))}
    repaired = jv.Plan(MESH, logical_axes={"mlp": typed, "stack": "stage"}).repair(tree)
    assert repaired == jv.Plan(MESH, logical_axes={"mlp": meant, "stack": "stage"})
    assert repaired.changes == (f"Changed logical axis 'mlp' from {typed!r} to {meant!r}.",)


def test_a_typo_in_a_logical_axis_that_only_activations_follow_is_found():
    plan, tree = jv.Plan(MESH, logical_axes={"heads": "modle", "stack": "stage"}), np.ones(8)
    [finding] = plan.check(tree).findings
    assert (finding.code, finding.fix) == ("unknown-axis", "write 'model'.")
    assert plan.repair(tree).check(tree).ok


def test_a_rule_beats_an_annotation():
    model, *_ = annotated_nnx()
    assert specs(jv.Plan(MESH), model)["kernel"] == P(None, "model")
    assert specs(jv.Plan(MESH, {"kernel": P("data")}), model)["kernel"] == P("data")


@pytest.mark.parametrize("make", CONTAINERS)
@pytest.mark.parametrize("preset", PRESETS)
def test_place_returns_a_like_container_and_leaves_its_input(make, preset):
    tree = make()
    before = jv.inspect(tree)
    plan = jv.Plan.preset(preset, tree, 8)
    assert plan.check(tree).ok
    placed = plan.place(tree)
    assert make is annotated_nnx or jax.tree.structure(placed) == jax.tree.structure(tree)
    assert plan.preview(tree) == jv.inspect(placed)
    assert jv.inspect(tree) == before
    for old, new in zip(jax.tree.leaves(tree), jax.tree.leaves(placed), strict=True):
        if getattr(old, "dtype", None) == "float32":
            np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("make", [train_state, annotated_nnx, lambda: jv.example("mlp")])
def test_shardings_and_exported_code_suit_device_put_and_jit(make):
    tree = make()
    logical_axes = {"embed": "data", "mlp": "model"}
    plan = jv.Plan(MESH, {"bias": P("model")}, logical_axes=logical_axes)
    assert "jaxviz" not in plan.to_code()
    for shardings in (plan.shardings(tree), executed(plan)["shardings"](tree)):
        assert jv.inspect(jax.device_put(tree, shardings)) == plan.preview(tree)
        assert jv.inspect(jax.jit(lambda x: x, out_shardings=shardings)(tree)) == plan.preview(tree)


@pytest.mark.parametrize("name", [*HOSTILE, "'''", "$size", "');raise SystemExit#"])
def test_names_stay_text_in_code_and_files(name, tmp_path):
    tree = {name: np.ones(8)}
    plan = jv.Plan.preset("fsdp", {name: struct(2**16)}, {name: 4}).replace(axis_types="explicit")
    code = executed(plan)
    assert (code["mesh"].axis_names, code["mesh"].axis_types) == ((name,), (AxisType.Explicit,))
    assert code["shardings"](tree)[name].spec == P(name)
    plan.save(tmp_path / "plan.json")
    assert jv.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize("rules", [{}, {"*": P("data")}])
@pytest.mark.parametrize(
    "make", [lambda: jnp.ones(8), lambda: put((8,)), lambda: put((8,), "data")]
)
def test_donating_the_result_spares_the_input(make, rules):
    array = make()
    total = np.sum(array.copy())
    placed = jv.Plan(MESH, rules).place(array)
    jax.jit(lambda x: x * 0, donate_argnums=0)(placed).block_until_ready()
    assert placed.is_deleted()
    assert np.sum(array) == total


def test_an_array_at_two_paths_becomes_two_that_can_be_donated():
    tree, plan = dict.fromkeys(("params", "ema"), put((8,), "data")), jv.Plan(MESH, {"*": "data"})
    placed = plan.place(tree)
    assert plan.preview(tree) == jv.inspect(placed)
    double = jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree), donate_argnums=0)
    assert double(placed)["ema"][1] == 2 * tree["ema"][1]


def test_an_overridden_nnx_annotation_follows_its_array():
    model, *_ = annotated_nnx()
    placed = jv.Plan.preset("fsdp", model, 8).place(model)
    with jax.set_mesh(placed.kernel[...].sharding.mesh):
        optimizer = nnx.Optimizer(placed, optax.adam(0.1), wrt=nnx.Param)
    assert jv.check((placed, optimizer)).ok
    assert model.kernel.get_metadata()["out_sharding"] == (None, "model")


OLD_MESH = mesh_of()
NNX_METADATA = {
    "names": {"out_sharding": (None, "model")},
    "own mesh": {"out_sharding": (None, "model"), "mesh": OLD_MESH},
    "a sharding": {"out_sharding": NamedSharding(OLD_MESH, P(None, "model"))},
    "own rules": {"out_sharding": (None, "tp"), "sharding_rules": (("tp", "model"),)},
    "for moments": {"out_sharding": (None, "model"), "optimizer_sharding": ("data", "model")},
}


@pytest.mark.parametrize("kind", NNX_METADATA)
@pytest.mark.parametrize("names", [("dp", "tp"), ("model", "data"), ("data", "model")])
def test_nnx_makes_an_optimizer_for_a_model_placed_on_another_mesh(kind, names):
    def under(mesh):
        return nullcontext() if kind in ("own mesh", "a sharding") else jax.set_mesh(mesh)

    def moment_of(model):
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        return optimizer.opt_state[0].mu["w"].get_value().sharding

    with under(OLD_MESH):
        model = nnx.Dict(w=nnx.Param(jnp.ones((8, 8)), **NNX_METADATA[kind]))
        before = moment_of(model)
    renames = dict(zip(MESH, names, strict=True))
    placed = jv.Plan(dict(zip(names, (2, 4), strict=True)), logical_axes=renames).place(model)
    sharding = placed.w.get_value().sharding
    assert sharding.spec == P(None, names[1])
    with under(sharding.mesh):
        after = moment_of(placed)
    assert after == NamedSharding(sharding.mesh, P(*map(renames.get, before.spec)))
    assert model.w.get_metadata().items() >= NNX_METADATA[kind].items()


def test_logical_names_that_flax_resolves_stay_in_a_placed_model():
    plan = jv.Plan(MESH, logical_axes={"mlp": "model"})
    with jax.set_mesh(OLD_MESH), nnx.logical_axis_rules(plan.logical_axes):
        model = nnx.Dict(w=nnx.Param(jnp.ones(8), out_sharding=("mlp",)))
        assert jax.tree.structure(plan.place(model)) == jax.tree.structure(model)
    assert plan.place(model).w.get_metadata()["out_sharding"] == ("model",)


def test_an_abstract_preview_equals_what_jit_makes():
    init = lambda: {"w": jnp.ones((8, 8))}  # noqa: E731
    abstract, plan = jax.eval_shape(init), jv.Plan(MESH, {"w": "data"})
    assert jv.inspect(jax.jit(init, out_shardings=plan.shardings(abstract))()) == plan.preview(
        abstract
    )


@pytest.mark.parametrize(
    ("path", "shape", "spec"),
    [
        ("up_proj/weight", (8, 4096, 1024), P(None, "model")),
        ("query/kernel", (32, 4096, 32, 128), P(None, None, "model")),
        ("out/kernel", (32, 128, 4096), P("model")),
        ("query/kernel", (8, 512, 512), P(None, None, "model")),
        ("norm/scale", (32, 512), P()),
    ],
)
def test_tensor_parallel_spares_layer_and_head_size_dimensions(path, shape, spec):
    tree = {path: struct(*shape)}
    assert specs(jv.Plan.preset("tp", tree, np.int64(8)), tree)[path] == spec


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda plan, tree: jv.diff(tree, plan), "plan.preview"),
        (lambda plan, tree: plan.place(nn.Dense(2)), "no array"),
        (lambda plan, tree: plan.place(tree, devices=[0, 1]), "JAX devices"),
        (lambda plan, tree: plan.place(tree, devices=mesh_of()), "needs 2 devices"),
        (lambda plan, tree: jv.Plan.preset(tree, "fsdp", 8), "name comes first"),
        (lambda plan, tree: jv.device_map(tree, filter=["a"]), "one glob"),
    ],
)
def test_mixed_up_arguments_are_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(jv.Plan("2"), np.ones(2))


def test_a_placed_equinox_model_keeps_its_settings():
    model = eqx.nn.inference_mode(equinox_model())
    placed = jv.Plan.preset("fsdp", model, 8).place(model)
    run = eqx.filter_jit(lambda m: m(jnp.ones(8)))
    assert placed.layers[1].inference is True
    np.testing.assert_allclose(run(placed), run(model), atol=1e-6)


def test_place_on_given_devices_under_another_mesh():
    with jax.set_mesh(mesh_of()):
        placed = jv.Plan("2", {"*": "data"}).place(jnp.ones(4), devices=jax.devices()[:5:-1])
    assert [device.id for device in jv.inspect(placed).leaves[0].devices] == [7, 6]


@pytest.mark.parametrize(
    ("plan", "tree", "error", "cause"),
    [
        (jv.Plan("8"), struct(8), ValueError, "abstract.*out_shardings"),
        (jv.Plan("8"), jv.inspect(np.ones(8)), ValueError, "abstract"),
        (jv.Plan("16"), np.ones(8), ValueError, r"16 devices are needed.*cpu_devices=16"),
        (jv.Plan("8", {"*": "data"}), np.ones(3), ValueError, r"(?s)repair.*indivisible"),
        (jv.Plan("8"), np.broadcast_to(np.float32(0), (2**42,)), MemoryError, "128 TiB of host"),
    ],
)
def test_place_explains_a_refusal(plan, tree, error, cause):
    with pytest.raises(error, match=cause):
        plan.place(tree)


def test_presets_follow_the_textbook():
    model = jv.inspect(jv.example("llama-3-8b", optimizer=False))
    expected = {
        "data parallel": (P(), P()),
        "FSDP": (P("data"), P("data")),
        "TP": (P(None, "model"), P("model")),
        "fsdp+tp": (P("data", "model"), P("model", "data")),
    }
    for name, (q, o) in expected.items():
        plan = jv.Plan.preset(name, model, 64)
        chosen = specs(plan, model)
        assert (chosen["layers/0/attn/q/kernel"], chosen["layers/31/attn/o/kernel"]) == (q, o)
        assert len(plan.rules) <= 8


@given(st.sampled_from(PRESETS), st.sampled_from([1, 6, 8, "2x3", "2x2x2"]), any_trees)
def test_presets_pass_on_any_tree(name, mesh, tree):
    assert jv.Plan.preset(name, tree, mesh).check(tree).ok


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_pass_with_adafactor(preset):
    params = {"dense": {"kernel": jnp.ones((128, 256))}}
    tree = {"params": params, "opt": optax.adafactor(0.1).init(params)}
    assert jv.Plan.preset(preset, tree, 8).check(tree).ok


def test_plans_are_values():
    plan = jv.Plan(MESH, {"a": P("data"), "b": None}, axis_types={"model": AxisType.Explicit})
    assert pickle.loads(pickle.dumps(plan)) == plan == plan.replace()
    assert plan != plan.replace(mesh={"model": 2, "data": 4})
    assert plan != plan.replace(rules={"b": None, "a": P("data")})
    assert plan.replace(mesh="model=8, x=1").axis_types == {"model": "Explicit", "x": "Auto"}
    with pytest.raises(TypeError):
        plan.rules["c"] = P()
    with pytest.raises(AttributeError):
        plan.mesh = {}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"mesh": {}}, "at least one"),
        ({"mesh": (4, 2)}, "named axis"),
        ({"mesh": {"data": 0}}, "whole number"),
        ({"mesh": {"data": 2.5}}, "whole number"),
        ({"mesh": {"": 2}}, "cannot name"),
        ({"mesh": {"data": 10**12}}, "limit of 262,144"),
        ({"mesh": "x".join("1" * 33)}, "limit of 32"),
        ({"mesh": MESH, "rules": {"w": 3}}, "not a spec"),
        ({"mesh": MESH, "rules": {" ": P()}}, "empty"),
        ({"mesh": MESH, "rules": P("data")}, "not a name and its value"),
        ({"mesh": MESH, "rules": [("w", P()), ("w ", P())]}, "already a rule"),
        ({"mesh": MESH, "rules": {"w": P(P.UNCONSTRAINED)}}, "cannot stand for a dimension"),
        ({"mesh": MESH, "rules": {"w": P(unreduced={"data"})}}, "whole values"),
        ({"mesh": MESH, "axis_types": "Manual"}, "Auto or Explicit"),
        ({"mesh": MESH, "axis_types": ["Auto"]}, "one for each"),
    ],
)
def test_bad_plans_name_their_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        jv.Plan(**arguments)
