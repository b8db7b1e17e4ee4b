"""A call is no way round an app's checks."""

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.plugins import BasePlugin, LoggingPlugin

from runcontrol_server.adapters.adk.live_options import may_go_live
from runcontrol_server.adapters.adk.served import Served
from tests.live.adk.conftest import FAILED
from tests.providers import User
from tests.providers.live import Turns
from tests.providers.live_reading import LIVE_MODEL


class Screen(BasePlugin):
    async def on_user_message_callback(self, **_):
        return None


def check(**_):
    return None


def app(*plugins, **fields):
    return App(name="app", root_agent=LlmAgent(name="agent", **fields), plugins=list(plugins))


@pytest.mark.parametrize(
    ("value", "may"),
    [
        (app(), True),
        (app(LoggingPlugin()), True),
        (app(Screen("screen")), False),
        (app(before_model_callback=check), False),
        (app(model="gemini-2.0-flash-exp", after_model_callback=check), False),
        (app(sub_agents=[LlmAgent(name="other", after_model_callback=check)]), False),
        (app(Screen("screen"), model=LIVE_MODEL, after_model_callback=check), True),
    ],
)
def test_an_app_with_guardrails_goes_live_only_if_it_is_made_for_calls(value, may, tmp_path, monkeypatch):
    monkeypatch.setattr(LlmAgent, "_default_live_model", LlmAgent.DEFAULT_LIVE_MODEL)
    assert may_go_live(Served(value, "app", tmp_path, {})) == may


def test_typed_text_passes_the_plugins_check(line):
    with line("masked") as talk:
        talk.call.send(text="It is 1111.")
        assert talk.model.next() == Turns([User("It is [pin].")])
        talk.answer("Thanks.")
        talk.call.send(text="Something forbidden.")
        assert talk.call.until("run_ended").status == FAILED
        assert [entry.text for entry in talk.history()] == ["It is [pin].", "Thanks."]


def test_answers_in_text_are_refused_if_a_callback_would_miss_them(line):
    talk = line("guarded", settings={"live": {"response_modalities": ["TEXT"]}})
    assert talk.call.refusal().reason == "AGENT_FAILED"
    assert "after_model_callback" in talk.call.error.details()
