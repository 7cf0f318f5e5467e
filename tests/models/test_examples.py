import dataclasses
import math

import jax
import numpy as np
import pytest
from flax import nnx

import jaxviz as jv
from jaxviz.models.config import CONFIGS
from jaxviz.models.networks import Transformer, abstract


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("GPT-2", 124_439_808),
        ("Llama-3-8B", 8_030_261_248),
        ("llama3 70b", 70_553_706_496),
        ("llama-3-405b", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
    ],
)
def test_parameter_counts_are_the_published_ones(name, published):
    placement = jv.inspect(jv.example(name, optimizer=False))
    assert sum(math.prod(leaf.shape) for leaf in placement) == published
    assert not placement.devices


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("mlp", np.ones((2, 784), "float32")),
        ("cnn", np.ones((2, 28, 28, 1), "float32")),
        ("transformer", np.arange(8).reshape(2, 4)),
    ],
)
@pytest.mark.slow
def test_real_models_give_the_same_output_once_placed(name, batch):
    model = jv.example(name, optimizer=False)
    placed = jv.Plan.preset("fsdp + tensor parallel", model, 8).place(model)
    run = nnx.jit(lambda model: model(batch))
    np.testing.assert_allclose(run(placed), run(model), atol=1e-4)


@pytest.mark.parametrize("name", ["gpt-2", "mixtral-8x7b"])
def test_abstract_models_are_working_models(name):
    config = dataclasses.replace(CONFIGS[name], layers=2)
    model = abstract(config)
    assert jv.inspect(model) == jv.inspect(nnx.eval_shape(lambda: Transformer(config, nnx.Rngs(0))))
    logits = jax.eval_shape(lambda model: model(np.zeros((2, 5), int)), model)
    assert logits.shape == (2, 5, config.vocabulary)


def test_an_unknown_example_lists_the_known():
    with pytest.raises(ValueError, match="Choose from transformer"):
        jv.example("gpt-9")
