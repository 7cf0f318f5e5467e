"""A `pmap` whose state already differs between the devices, as in the middle of a faulty run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxviz as jv
from tests.checks.function.helpers import codes, problems
from tests.checks.pasting import pasted

W, X = (np.random.default_rng(0).normal(size=s).astype("float32") for s in [(3, 3), (8, 2, 3)])
COPIES = np.stack([W] * 8)
pytestmark = pytest.mark.slow
TX = optax.sgd(0.1, momentum=0.9)


def loss(w, x):
    return (jnp.tanh(x @ w) ** 2).mean()


def trainer(combine):
    def step(w, state, x):
        updates, state = TX.update(combine(jax.grad(loss)(w, x), "i"), state)
        return w + updates, state

    return jax.pmap(step, "i")


FAULTY, HEALTHY = trainer(lambda grads, _: grads), trainer(lax.pmean)


@pytest.fixture(scope="module")
def drifted():
    return FAULTY(COPIES, TX.init(COPIES), X)


def test_a_forgotten_pmean_is_named_after_the_copies_have_drifted(drifted):
    before = np.array(drifted[0])
    cause, given, *_ = jv.check_function(FAULTY, *drifted, X).findings
    assert cause.severity == "error"
    assert cause.message.startswith("The shards along 'i' never combine their gradients")
    assert (given.code, given.paths) == ("replicas-differ", ("args/0", "args/1/0/trace"))
    np.testing.assert_array_equal(drifted[0], before)


def test_a_mended_step_is_not_blamed_for_its_state(drifted):
    report = jv.check_function(HEALTHY, *drifted, X)
    assert problems(report) == ["replicas-differ"]
    state = pasted(report.findings[0], "jax.tree.map", state=drifted)
    assert jv.check_function(HEALTHY, *state, X).ok


def test_statistics_and_metrics_may_differ():
    def step(w, mean, total, x):
        value, grads = jax.value_and_grad(loss)(w, x)
        return w - lax.pmean(grads, "i"), 0.9 * mean + 0.1 * x.mean(0), total + value

    report = jv.check_function(jax.pmap(step, "i"), COPIES, X[:, 0], X[:, 0, 0], X)
    assert report.ok
    assert ("partly-checked", "args/1", "args/2") in codes(report)


def test_a_batch_that_a_gradient_updates_is_still_a_batch():
    def attack(w, x, targets):
        return x + jax.grad(lambda x: ((x @ w - targets) ** 2).sum())(x)

    assert jv.check_function(jax.pmap(attack), COPIES, X, X[::-1]).ok


def test_experts_are_not_taken_for_drifted_copies(drifted):
    def step(w, x):
        return w - jax.grad(lambda w: loss(w, lax.all_gather(x @ w, "i")))(w)

    with pytest.raises(ValueError, match="reference="):
        jv.check_function(jax.pmap(step, "i"), drifted[0], X)
