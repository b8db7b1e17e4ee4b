"""Streaming, settings, denials and providers' errors, with both clients and the commands."""

import json

import pytest

import runcontrol
from runcontrol import AbortSignal, errors


@pytest.mark.parametrize(("streaming", "shown"), [(None, "draft\n\nanswer"), ("messages", "answer")])
def test_a_withdrawn_message_is_not_in_the_result(client, streaming, shown):
    with client.stream("go", agent="hesitant", streaming=streaming) as stream:
        assert "".join(stream.text()) == shown
    assert stream.result.text == "answer"
    assert client.execute("go", agent="hesitant", streaming="tokens").text == "answer"


def test_only_a_caller_who_can_use_tokens_gets_them(client):
    def tokens(start, **options):
        return start("go", agent="hesitant", **options).output["tokens"]

    assert not tokens(client.run) and not tokens(client.execute)
    assert tokens(client.run, streaming="tokens") and tokens(client.run, signal=AbortSignal())
    with pytest.raises(ValueError, match="one of tokens, messages"):
        tokens(client.run, streaming="words")


def test_settings_reach_the_agent_and_a_regeneration_may_change_them(client, session):
    first = client.run("go", agent="hesitant", session_id=session, settings={"model": "small"})
    assert first.output["settings"] == {"model": "small"}
    again = client.run(session_id=session, replace_run_id=first.run_id, settings={"model": "large"})
    assert again.output["settings"] == {"model": "large"}
    with pytest.raises(errors.InvalidField, match="user_id"):
        client.run("go", session_id=session, settings={"user_id": "bob"})


@pytest.mark.parametrize(("size", "is_announced"), [(10, False), (100_000, True)])
def test_a_large_request_says_so_in_a_header(connect, relay, size, is_announced):
    relay.hold_when = lambda data: b"runcontrol-large-request" in data
    relay.release.set()
    client = connect(relay.address, channel_options={"grpc.use_local_subchannel_pool": 1})
    assert len(client.run("x" * size, agent="echo").text) == size
    assert relay.holding.is_set() == is_announced


def test_a_denial_carries_its_reason(client, session):
    (interrupt,) = client.run("go", agent="payer", session_id=session).interrupts
    denied = client.resume(runcontrol.deny(interrupt, "too much"), session_id=session)
    assert denied.text == "not paid: too much"


@pytest.mark.parametrize(("status", "retryable", "advice"), [(401, False, "will not"), (429, True, "may")])
def test_a_providers_error_says_its_status_and_whether_to_retry(client, status, retryable, advice):
    with pytest.raises(errors.RunFailed) as caught:
        client.run(str(status), agent="refused")
    error = caught.value
    assert (error.reason, error.http_status, error.retryable) == ("PROVIDER_ERROR", status, retryable)
    assert f"HTTP {status}" in str(error) and f"a retry {advice} help" in str(error)


def test_the_commands_take_streaming_and_settings(cli):
    drafted = cli("run", "-a", "hesitant", "go")
    assert drafted.stdout.startswith("draft\nanswer\n") and "withdrew that message" in drafted.stderr
    checked = cli("chat", "-a", "hesitant", "--streaming", "messages", "--settings", '{"n": 1}', input="go\n")
    said, output = checked.stdout.removeprefix("> ").splitlines()[:2]
    assert (said, json.loads(output)) == ("answer", {"tokens": False, "settings": {"n": 1}})
    assert ["hesitant", "plain", "tokens"] in [line.split()[:3] for line in cli("agents").stdout.splitlines()]


def test_the_commands_give_a_denials_reason_and_show_a_providers_error(cli, control, session):
    (interrupt,) = control.run("go", agent="payer", session_id=session).interrupts
    cli("resume", session, "--approve", interrupt.id, "--reason", "fine", code=2)
    assert (
        cli("resume", session, "--deny", interrupt.id, "--reason", "no funds").stdout
        == "not paid: no funds\n"
    )
    failed = cli("run", "-a", "refused", "429", code=1).stderr
    assert "HTTP 429" in failed and "a retry may help" in failed
