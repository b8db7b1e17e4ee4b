"""Each browser test runs on one set-up, or with CONSOLE_SETUPS=all on every one that it can."""

import os
import zlib
from contextlib import ExitStack
from functools import cache

import pytest
from playwright.sync_api import expect

from tests.client.support import BOOKING, Gate
from tests.console.browser import Console, chromium
from tests.console.setups import SETUPS, deploy
from tests.harness import AGENTS, ROOT

SCRIPTED = f"{AGENTS / 'scripted.py'}:agent"
SERVED = (
    SCRIPTED,
    BOOKING,
    f"voice={ROOT / 'tests' / 'live' / 'agents.py'}:agent",
    f"{ROOT / 'tests' / 'console' / 'agents.py'}:strict",
    f"{ROOT / 'examples' / 'plain.py'}:echo",
    f"drafting={AGENTS / 'drafting.py'}:agent",
    *(f"{ROOT / 'tests' / 'client' / 'agents.py'}:{name}" for name in ("builder", "unruly")),
)


def pytest_configure(config):
    config.addinivalue_line("markers", "setups(*names, usual): where a console test can run, and does in CI")


def pytest_generate_tests(metafunc):
    if "setup" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("setups")
    possible = (mark and mark.args) or SETUPS
    # By its name, so that a test stays where it is when others are added.
    drawn = possible[zlib.crc32(metafunc.function.__name__.encode()) % len(possible)]
    usual = (mark and mark.kwargs.get("usual")) or [drawn]
    metafunc.parametrize("setup", possible if os.environ.get("CONSOLE_SETUPS") == "all" else usual)


@pytest.fixture(scope="session")
def deployments(tmp_path_factory):
    """Starts a set-up with some arguments of `serve` when it is first asked for."""
    with ExitStack() as stack:

        @cache
        def deployment(setup, arguments=SERVED):
            return stack.enter_context(deploy(setup, arguments, tmp_path_factory.mktemp(setup)))

        yield deployment


@pytest.fixture
def deployment(deployments, setup):
    return deployments(setup)


@pytest.fixture
def api(deployment):
    return deployment.api("agent")


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


# Playwright keeps an event loop running in this thread, which must be gone before another file's async tests.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")


@pytest.fixture
def console(browser, deployment):
    console = Console(browser.new_page(), deployment.http, deployment.token)
    yield console
    console.page.close()
    assert console.errors == []
