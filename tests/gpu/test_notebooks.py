"""The notebooks, on the attached GPUs."""

import pytest

from tests.workshop.notebooks import FOUND, run_notebook

ON_A_GPU = "assert jv.setup().accelerators[0].platform == 'gpu'\n"


@pytest.mark.gpu
@pytest.mark.lab
@pytest.mark.parametrize("name", FOUND)
def test_a_notebook_finds_its_fault_on_the_attached_devices(name):
    run_notebook(name, ON_A_GPU + FOUND[name], platforms="")
