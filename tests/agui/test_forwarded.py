"""Settings and streaming modes from `forwardedProps`, and what the real client makes of such runs."""

import json

import httpx
import pytest

from runcontrol_server.testing import Server
from tests.agents.scripted import script
from tests.agui.fronts import Page, body, events_of, resolve, user
from tests.auth.support import token_of, write_callers
from tests.harness import AGENTS, ROOT

pytestmark = pytest.mark.xdist_group("agui")
SETTINGS = script(["settings"])
DRAFT = script(["say", "draft"], ["withdraw"], ["say", "answer"])
# What CopilotKit sends of its own accord, in its 1.10 runtime and since.
COPILOTKIT = {
    "config": {},
    "threadMetadata": {},
    "nodeName": "chat",
    "streamSubgraphs": True,
    "a2uiCatalogAvailable": True,
    "copilotkit": {"ui": {}},
    "copilotCloudPublicApiKey": "ck_pub",
    "__copilotkitRequestId": "1",
}


@pytest.fixture
def page(node, server, session):
    return Page(node, f"{server.http}/agui/drafting", session)


@pytest.mark.parametrize(
    "props",
    [
        {"model": "small"},
        {"configurable": {"model": "small"}},
        {"context": {"model": "small"}},
        {**COPILOTKIT, "config": {"configurable": {"model": "small"}}},
    ],
)
def test_settings_arrive_however_they_are_wrapped(page, props):
    events = page.say(SETTINGS, forwardedProps=props)
    assert (events.custom("settings"), events.warnings) == ([{"model": "small"}], [])


@pytest.mark.parametrize(
    ("props", "named"),
    [
        ({"config": {"configurable": {"thread_id": "other", "n": 1}}}, "thread_id"),
        ({"config": {"recursion_limit": 5}, "n": 1}, "recursion_limit"),
        ({"authorization": "Bearer hunter2", "n": 1}, "authorization"),
        ({"config": {"configurable": {"authToken": "hunter2", "n": 1}}}, "authToken"),
        ({"n": 0, "configurable": {"n": 1}}, "two values"),
    ],
)
def test_a_key_that_is_left_out_is_named_and_the_run_goes_on(page, api, props, named):
    events = page.say(SETTINGS, forwardedProps=props, runId="r")
    (warning,) = events.custom("runcontrol.warning")
    assert warning["code"] == "SETTING_IGNORED" and named in warning["message"]
    assert events.custom("settings") == [{"n": 1}]
    stored = api.watch(page.thread, "r")
    stored.finish()
    assert "hunter2" not in str(stored.events)


def test_an_end_users_page_sets_only_the_listed_keys(tmp_path, session):
    callers = write_callers(tmp_path / "callers.toml", alice={"user_id": "alice"})
    options = "--http", "127.0.0.1:0", "--auth-file", str(callers), "--user-setting", "tone"
    props = {**COPILOTKIT, "config": {"configurable": {"tone": "dry", "model": "large"}}}
    with Server(f"{AGENTS}/drafting.py:agent", *options, env={"PYTHONPATH": str(ROOT)}) as server:
        response = httpx.post(
            f"{server.http}/agui/agent",
            json=body(session, user(SETTINGS), forwardedProps=props),
            headers={"authorization": f"Bearer {token_of('alice')}"},
            trust_env=False,
            timeout=60,
        )
    events = events_of(response)
    (warning,) = events.custom("runcontrol.warning")
    assert "'model'" in warning["message"] and "--user-setting" in warning["message"]
    assert events.custom("settings") == [{"tone": "dry"}]


@pytest.mark.parametrize("given", [{}, {"n": 1}, {"n": 2}])
def test_a_denial_has_its_reason_and_settings_and_can_be_repeated(post, lines, given):
    asked = post(user(script(["gate", str(lines)])), agent="drafting", forwardedProps={"n": 1})
    resume = [resolve(asked.outcome["interrupts"][0], {"approved": False, "reason": "too late"})]
    for props in given, given, {}, {"n": 3}:
        events = post(agent="drafting", resume=resume, forwardedProps=props)
        assert events.custom("settings") == [given or {"n": 1}]
        assert "too late" in events.of("TOOL_CALL_RESULT")[0]["content"]
        assert events.custom("refusals")[0][0][0] == "too late"


@pytest.mark.parametrize("ending", [[], [["fail"]]])
def test_a_withdrawn_message_leaves_the_page(page, ending):
    events = page.say(script(["think", "hm"], ["withdraw"], *json.loads(DRAFT), *ending))
    _, withdrawn = events.custom("runcontrol.withdrawn")
    assert withdrawn["messageId"] == events.of("TEXT_MESSAGE_START")[0]["messageId"]
    assert page.texts[1:] == page.reloaded().texts[1:] == ["answer"]
    assert "MESSAGES_SNAPSHOT" not in page.say(script(["say", "more"])).types


@pytest.mark.parametrize(
    ("agent", "streaming", "text"),
    [("careful", None, "answer"), ("careful", "tokens", "draftanswer"), ("drafting", "messages", "answer")],
)
def test_a_draft_is_sent_only_as_tokens(node, server, session, agent, streaming, text):
    page = Page(node, f"{server.http}/agui/{agent}", session)
    assert page.say(DRAFT, forwardedProps={"runcontrol": {"streaming": streaming}}).text == text
    assert page.texts[1:] == ["answer"]


@pytest.mark.parametrize(
    "props",
    [{"runcontrol": {"streaming": ["tokens"]}}, dict.fromkeys(map(str, range(1001))), {"text": "x" * 2**18}],
    ids=["unknown mode", "too many keys", "too large"],
)
def test_malformed_props_are_refused(http, session, props):
    response = http.post("/agui/drafting", json=body(session, user(DRAFT), forwardedProps=props))
    assert response.status_code == 400 and "forwardedProps" in response.json()["message"]


def test_a_providers_error_has_its_status(page):
    events = page.say(script(["refused", 429]))
    assert events.error == "PROVIDER_ERROR"
    assert events[-1]["metadata"]["runcontrol"] == {
        "reason": "RATE_LIMITED",
        "httpStatus": 429,
        "retryable": True,
    }
