import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from runcontrol_server.testing import Server
from tests.agui.fronts import Page, body, events_of
from tests.client.support import BOOKING
from tests.harness import AGENTS, ROOT, Api, require

HERE = Path(__file__).parent


@pytest.fixture(scope="package")
def server():
    with Server(
        f"main={HERE}/agents.py:agent",
        f"{HERE}/agents.py:toolless",
        f"drafting={AGENTS}/drafting.py:agent",
        f"{AGENTS}/drafting.py:careful",
        f"{ROOT}/tests/client/agents.py:builder",
        BOOKING,
        *("--http", "127.0.0.1:0", "--heartbeat", "0.2"),
        *("--allow-host", "Agents.test", "--allow-origin", "https://App.test:443/"),
        env={"PYTHONPATH": str(ROOT)},
    ) as server:
        yield server
        assert "A call failed" not in server.log and "ASGI" not in server.log


@pytest.fixture(scope="package")
def api(server):
    return Api(server.address, "main")


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(base_url=server.http, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def post(http, session):
    return lambda *messages, agent="main", **fields: events_of(
        http.post(f"/agui/{agent}", json=body(session, *messages, **fields))
    )


@pytest.fixture(scope="package")
def node(tmp_path_factory):
    program, folder = require("node"), tmp_path_factory.mktemp("ag-ui-client")
    for name in "package.json", "package-lock.json", "page.js":
        shutil.copy(HERE / name, folder)
    install = [require("npm"), "ci", "--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(install, cwd=folder, check=True)
    with subprocess.Popen(
        [program, "page.js"], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        yield process
        process.kill()


@pytest.fixture
def page(node, server, session):
    return Page(node, f"{server.http}/agui/main", session)


@pytest.fixture
def lines(tmp_path):
    path = tmp_path / "lines"
    path.touch()
    return path
