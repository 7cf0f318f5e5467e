import functools

import pytest

import jaxviz as jv
from tests.steps.helpers import needs_cuda


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def dry_run(request):
    return functools.partial(jv.dry_run, compiler=request.param)
