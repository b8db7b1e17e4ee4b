from functools import cache

import pytest

from tests.providers import MODELS, StandIn


@pytest.fixture(scope="package")
def stand_in():
    with StandIn() as server:
        yield server


@pytest.fixture(scope="package")
def connect(stand_in):
    """Gives the client for a format. The import is late, since every test process collects this folder."""
    from tests.providers.clients import CLIENTS

    return cache(lambda name, **options: CLIENTS[name](stand_in.url, **options))


@pytest.fixture(params=MODELS)
def format_name(request):
    return request.param


@pytest.fixture
def client(connect, format_name):
    return connect(format_name)
