from contextlib import closing
from functools import partial

import pytest

from tests.differential.harness import Sides


@pytest.fixture(scope="module")
def sides(request, tmp_path_factory):
    with closing(
        Sides(request.module.AGENTS, request.module.NAMES, tmp_path_factory.mktemp("sides"))
    ) as both:
        yield both


@pytest.fixture(params=[True, False], ids=["tokens", "messages"])
def stream(request):
    return request.param


@pytest.fixture
def compare(sides, stream):
    return partial(sides.compare, stream=stream)
