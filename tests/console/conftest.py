import re

import pytest
from playwright.sync_api import expect

from runcontrol_server.testing import Server
from tests.client.support import BOOKING
from tests.console.browser import Console, chromium
from tests.harness import AGENTS, ROOT, Api

SERVE = [f"{AGENTS / 'scripted.py'}:agent", f"{ROOT / 'examples' / 'plain.py'}:echo", "--http", "127.0.0.1:0"]


@pytest.fixture(scope="package")
def server():
    more = f"drafting={AGENTS / 'drafting.py'}:agent", f"{ROOT / 'tests' / 'client' / 'agents.py'}:builder"
    with Server(*SERVE, *more, BOOKING, env={"PYTHONPATH": str(ROOT)}) as server:
        yield server
        assert not re.search("A call failed|Exception in ASGI", server.log), server.log


@pytest.fixture(scope="package")
def api(server):
    return Api(server.address, "agent")


# Playwright keeps an event loop running in this thread, which must be gone before another file's async tests.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")


@pytest.fixture
def console(browser, server):
    console = Console(browser.new_page(), server)
    yield console
    console.page.close()
    assert console.errors == []
