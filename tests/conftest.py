import pytest

from runcontrol_server.system import garbage
from runcontrol_server.testing import serve_agents  # noqa: F401
from tests.harness import Postgres, new_id


def pytest_configure():
    garbage.expect_imports()


def pytest_collection_finish():
    garbage.settle()


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.close()


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def new_ledger(request, tmp_path_factory):
    """Gives the `db` of a fresh ledger. A test that uses it runs on both back ends."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    return lambda: str(tmp_path_factory.mktemp("ledger") / "ledger.db")


@pytest.fixture
def session():
    return new_id()


@pytest.fixture
def path(tmp_path):
    """A file for tools to write."""
    return str(tmp_path / "notes")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay in one process, where they share their servers."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))
