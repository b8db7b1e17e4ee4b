"""A server that freezes or dies, and comes back."""

import signal

import pytest
from playwright.sync_api import expect

from tests.console.conftest import SCRIPTED
from tests.console.support import DETACHED, hanging

pytestmark = pytest.mark.setups(usual=["sqlite"])


@pytest.fixture
def deployment(deployments, setup):
    return deployments(setup, (SCRIPTED,))


def test_a_frozen_server_shows_as_reconnecting_and_its_clocks_stop(console, deployment, api, session):
    page = console.page
    stream = hanging(api, session, user_id=session)
    page.clock.install()
    console.visit("runs", user=session)
    expect(console.listed).to_contain_text("running")
    for server in deployment.servers:
        server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_text("Reconnecting…")).to_be_visible()
        shown = console.listed.text_content()
        page.clock.run_for(3000)
        assert console.listed.text_content() == shown
    finally:
        for server in deployment.servers:
            server.process.send_signal(signal.SIGCONT)
    expect(page.get_by_text("Reconnecting…")).to_have_count(0)
    stream.call.cancel()
    expect(console.listed).not_to_contain_text("running")


def test_the_page_catches_up_after_the_server_is_lost(console, deployment, api, session):
    hanging(api, session, ["say", "so far"], **DETACHED)
    console.open(session)
    expect(console.texts.last).to_have_text("so far")
    for server in deployment.servers:
        server.stop(signal.SIGKILL)
    try:
        expect(console.page.get_by_text("Reconnecting…")).to_be_visible()
        console.box.fill("typed meanwhile")
        console.box.press("Enter")
        expect(console.notice).to_contain_text("cannot be reached")
    finally:
        for server in deployment.servers:
            server.start()
    expect(console.conversation).to_contain_text("SERVER_LOST")
    expect(console.notice.or_(console.page.get_by_text("Reconnecting…"))).to_have_count(0)
    console.box.press("Enter")
    expect(console.texts.last).to_have_text("echo: typed meanwhile")
