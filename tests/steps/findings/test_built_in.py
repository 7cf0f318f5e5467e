"""For a built-in step, findings speak of the model and the plan."""

import ast
import re

import pytest

import jaxviz as jv
from tests.steps.findings.helpers import advised_spec, device

pytestmark = [pytest.mark.slow, pytest.mark.once]

CONFIG = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "vocab_size": 1024,
}
BATCH = jv.Plan("data=8", {"batch": "data"})


@pytest.fixture(scope="module")
def step():
    return jv.training_step(CONFIG, batch=512, length=128)


@pytest.fixture(scope="module")
def healthy(step):
    return jv.dry_run(step, plan=BATCH)


def found_in(run, code):
    assert ".py" not in "".join(map(str, run.findings))
    return next(finding for finding in run.findings if finding.code == code)


def advised_options(finding):
    name, value = re.search(r"step\.replace\((\w+)=(.*?)\)", finding.fix).groups()
    return {name: ast.literal_eval(value)}


def test_a_step_that_saves_too_much_is_told_its_remat_option(step, healthy):
    hardware = device(healthy.total_bytes // 2**20 + 1)
    run = jv.dry_run(step.replace(remat="none"), plan=BATCH, hardware=hardware)
    found = found_in(run, "over-memory")
    assert "saved for the backward pass in the model's MLP" in found.message
    assert step.options | advised_options(found) == step.options
    assert healthy.total_bytes < hardware.memory_bytes < run.total_bytes


def test_a_step_with_too_large_a_batch_is_told_how_many_microbatches(step):
    large, hardware = step.replace(batch=4096), device(1500)
    run = jv.dry_run(large, plan=BATCH, hardware=hardware)
    options = advised_options(found_in(run, "over-memory"))
    assert list(options) == ["accumulation"]
    assert jv.dry_run(large.replace(**options), plan=BATCH, hardware=hardware).fits


def test_a_step_whose_gradients_do_not_fit_is_told_a_preset(step):
    small, hardware = step.replace(batch=8), device(450)
    run = jv.dry_run(small, plan=BATCH, hardware=hardware)
    preset = re.search(r"as the '(.*?)' preset", found_in(run, "over-memory").fix)[1]
    assert jv.dry_run(small, plan=jv.Plan.preset(preset, small, 8), hardware=hardware).fits


def test_one_sequence_that_does_not_fit_is_told_to_split_the_layers(step):
    long, hardware = step.replace(batch=8, length=1024), device(90)
    run = jv.dry_run(long, plan=jv.Plan.preset("fsdp", long, 8), hardware=hardware)
    preset = re.search(r"with the '(.*?)' preset", found_in(run, "over-memory").fix)[1]
    plan = jv.Plan.preset(preset, long, "data=8, model=4")
    assert jv.dry_run(long, plan=plan, hardware=hardware).fits


def test_a_microbatch_that_the_mesh_does_not_divide_repeats_work(step, healthy):
    run = jv.dry_run(step.replace(accumulation=128), plan=BATCH)
    found = found_in(run, "repeated-work")
    assert "A microbatch of 4 does not split over 8 devices" in found.message
    mended = jv.dry_run(step.replace(**advised_options(found)), plan=BATCH)
    assert not mended.findings
    assert mended.flops == healthy.flops < run.flops / 2


def test_an_idle_axis_is_given_the_batch(step, healthy):
    plan = BATCH.replace(mesh="data=2, model=4")
    run = jv.dry_run(step, plan=plan)
    spec = advised_spec(found_in(run, "repeated-work"))
    mended = jv.dry_run(step, plan=plan.replace(rules={"batch": spec}))
    assert mended.flops == healthy.flops == run.flops / 4


def test_logical_axes_that_replicate_the_batch_are_named(step, healthy):
    run = jv.dry_run(step, plan=BATCH.replace(logical_axes={"batch": None}))
    assert "map 'batch' to 'data' in the plan's logical_axes" in found_in(run, "repeated-work").fix
    mended = jv.dry_run(step, plan=BATCH.replace(logical_axes={"batch": "data"}))
    assert mended.flops == healthy.flops == run.flops / 8


def test_a_plan_that_shards_the_layers_is_told_a_preset(step):
    run = jv.dry_run(
        step, plan=BATCH.replace(rules={"batch": "data", "**/layers/**/kernel": "data"})
    )
    preset = re.search(r"as the '(.*?)' preset", found_in(run, "large-gather").fix)[1]
    mended = jv.dry_run(step, plan=jv.Plan.preset(preset, step, 8))
    assert not mended.findings
    assert max(x.bytes for x in mended.collectives) <= max(x.bytes for x in run.collectives) / 8


def test_a_step_of_ones_own_around_the_model_is_not_sent_into_jaxviz(step):
    def own(state, batch):
        return step.fn(state, batch)

    arguments = step.arguments.values()
    run = jv.dry_run(own, *arguments, plan=BATCH, hardware=device(450), donate_argnums=0)
    assert "preset" in found_in(run, "over-memory").fix
