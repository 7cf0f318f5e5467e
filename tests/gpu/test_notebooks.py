"""The notebooks, on the attached GPUs."""

import os

import pytest

from tests.helpers import output_of, python
from tests.workshop.notebooks import FOUND, WITH_FEW, run_notebook, run_with_few, running_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.lab]

AS_USERS_DO = {"JAX_PLATFORMS": "", "XLA_FLAGS": ""}
ON_A_GPU = "assert jv.setup().accelerators[0].platform == 'gpu'\n"


@pytest.fixture(scope="module")
def gpus():
    """The names by which CUDA_VISIBLE_DEVICES can choose among the GPUs that we were given."""
    if given := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return given.split(",")
    code = "import jaxviz; print('count:', len(jaxviz.setup().accelerators))"
    count = output_of(python(code, JAX_PLATFORMS="")).partition("count:")[2].split()[0]
    return list(map(str, range(int(count))))


@pytest.mark.parametrize("name", FOUND)
def test_a_notebook_finds_its_fault_on_the_attached_devices(name):
    run_notebook(name, ON_A_GPU + FOUND[name], **AS_USERS_DO)


@pytest.mark.parametrize(("name", "count"), WITH_FEW)
def test_a_notebook_finds_its_fault_on_a_few_of_them(name, count, gpus):
    if count > len(gpus):
        pytest.skip(f"This needs {count} GPUs.")
    visible = ",".join(gpus[:count])
    with running_kernel(CUDA_VISIBLE_DEVICES=visible, **AS_USERS_DO) as kernel:
        run_with_few(kernel, name, count, ON_A_GPU)
