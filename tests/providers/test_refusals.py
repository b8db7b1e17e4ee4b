"""The stand-in refuses what the providers refuse, with errors that their clients understand."""

import httpx
import pytest

from tests.providers import API_KEY, MODELS, PNG, Call, Say, Think, User

pytestmark = pytest.mark.xdist_group("providers")
CALLS = [Call("add", {"a": 1}, "first"), Call("add", {"a": 2}, "second")]


@pytest.fixture
def refusal(stand_in):
    """Gives the rule and the status with which a request is refused."""

    def ask(client, history, **options):
        with stand_in.script(["fine"], refusals_expected=True) as script, pytest.raises(Exception) as caught:
            client.ask(history, **options)
        (refused,) = script.refusals
        assert (getattr(caught.value, "status_code", None) or caught.value.code) == refused.status
        assert refused.message[:15] in str(caught.value)
        return refused.rule, refused.status

    return ask


@pytest.fixture
def after(stand_in):
    """Gives the history after one reply."""

    def history(client, *reply, **options):
        with stand_in.script([reply]):
            return [client.user("go"), *client.ask([client.user("go")], **options).messages]

    return history


def test_each_call_needs_its_result_before_the_next_message(client, refusal, after):
    history, (first, second) = after(client, *CALLS), (client.result(call, "3") for call in CALLS)
    for rest in [], [client.user("next")], [first, client.user("next")], [first, client.user("next"), second]:
        assert refusal(client, history + rest) == ("call_without_result", 400)


def test_each_result_needs_its_call(client, refusal, after):
    result = client.result(CALLS[0], "3")
    assert refusal(client, [client.user("go"), result]) == ("result_without_call", 400)
    assert refusal(client, [*after(client, CALLS[0]), result, result]) == ("result_without_call", 400)


def test_a_file_must_be_sound_and_of_a_known_type(client, refusal):
    assert refusal(client, [client.file("image/png", PNG[1:])]) == ("corrupt_file", 400)
    assert refusal(client, [client.file("application/zip", b"PK")]) == ("unsupported_file", 400)


def test_a_wrong_key_is_refused(connect, format_name, refusal):
    client = connect(format_name, key="wrong")
    status = 400 if format_name in ("gemini", "interactions") else 401
    assert refusal(client, [client.user("go")]) == ("wrong_key", status)


@pytest.mark.parametrize("text", [b"\\ud83d", b"\xe9"], ids=["half_a_pair", "latin_1"])
def test_text_must_be_valid_utf_8(stand_in, text):
    headers = {"authorization": f"Bearer {API_KEY}", "x-api-key": API_KEY, "x-goog-api-key": API_KEY}
    with httpx.Client(base_url=stand_in.url, headers=headers) as http:
        for path in "messages", "chat/completions", "responses", "models/any:generateContent", "interactions":
            assert http.post(f"/v1/{path}", content=b'{"model": "%s"}' % text).status_code == 400
            assert stand_in.refusals.pop().rule == "invalid_json"


def test_anthropic_refuses_blank_text(connect, refusal, after):
    claude = connect("anthropic")
    assert refusal(claude, [claude.user("\n")]) == ("blank_text", 400)
    assert refusal(claude, [*after(claude, "\n\n"), claude.user("next")]) == ("blank_text", 400)
    assert refusal(claude, [*after(claude), claude.user("next")]) == ("empty_message", 400)


def test_anthropic_refuses_two_calls_with_one_id(connect, refusal, after):
    claude = connect("anthropic")
    result = claude.result(CALLS[0], "3")
    assert refusal(claude, [*after(claude, CALLS[0], CALLS[0]), result, result]) == ("repeated_id", 400)


def test_anthropic_thinking_needs_its_own_signature(connect, refusal, after):
    claude = connect("anthropic")
    history = [*after(claude, Think("hm"), "yes"), claude.user("next")]
    block = history[1]["content"][0]
    block["thinking"] = "other"
    assert refusal(claude, history) == ("wrong_signature", 400)
    block["signature"] = ""
    assert refusal(claude, history) == ("missing_signature", 400)


def test_anthropic_thinking_is_bound_to_what_came_before_it(connect, refusal, after):
    claude = connect("anthropic")
    history = [*after(claude, Think("hm"), "yes"), claude.user("next")]
    assert refusal(claude, history, system="New.") == ("wrong_binding", 400)
    assert refusal(claude, history, tools=[]) == ("wrong_binding", 400)
    assert refusal(claude, [claude.user("other"), *history[1:]]) == ("wrong_binding", 400)
    drop = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert claude.ask(history, tools=[], thinking=drop).text
    assert claude.ask(history, tools=[], model="claude-sonnet-5").text


def test_chat_refuses_a_models_message_between_a_call_and_its_result(connect, refusal, after):
    chat = connect("chat")
    history = [*after(chat, CALLS[0]), {"role": "assistant", "content": "and"}, chat.result(CALLS[0], "3")]
    assert refusal(chat, history) == ("call_without_result", 400)


def test_a_reasoning_item_and_its_follower_come_back_together(connect, refusal, after):
    client = connect("responses")
    go, reasoning, message = after(client, Think("hm"), "yes")
    assert refusal(client, [go, reasoning, go]) == ("orphaned_reasoning", 400)
    assert refusal(client, [go, message, go]) == ("missing_reasoning", 400)
    assert refusal(client, [*after(client, Think("hm"), "yes", store=False), go]) == ("unknown_item", 404)
    sealed = after(client, Think("hm"), "yes", store=False, include=["reasoning.encrypted_content"])
    assert client.ask([*sealed, go]).calls
    assert refusal(client, [*sealed[:2], go]) == ("orphaned_reasoning", 400)


@pytest.mark.parametrize(
    ("name", "option"), [("responses", "previous_response_id"), ("interactions", "previous_interaction_id")]
)
def test_the_history_that_the_provider_keeps_is_checked_too(stand_in, connect, refusal, name, option):
    client = connect(name)
    with stand_in.script([CALLS[0], "done"]) as script:
        chained = {option: client.ask([client.user("go")]).id}
        client.ask([client.result(CALLS[0], "3")], **chained)
    assert script.requests[-1].text == "go"
    assert refusal(client, [client.user("next")], **chained) == ("call_without_result", 400)
    assert refusal(client, [client.user("next")], **{option: "unknown"})[0] == "unknown_previous"


def test_an_openai_conversation_keeps_its_history(stand_in, connect):
    client = connect("responses")
    conversation = client.client.conversations.create().id
    with stand_in.script(["one", "two"]) as script:
        for text in "a", "b":
            client.ask([client.user(text)], conversation=conversation)
    assert script.requests[-1].entries == [User("a"), Say("one"), User("b")]


def test_gemini_needs_the_signature_of_a_call_in_the_current_turn(connect, refusal, after):
    gemini = connect("gemini")
    history = [*after(gemini, CALLS[0]), gemini.result(CALLS[0], "3")]
    (part,) = history[1]["parts"]
    part["thought_signature"] = b"made up"
    assert refusal(gemini, history) == ("wrong_signature", 400)
    part["thought_signature"] = b"skip_thought_signature_validator"
    assert gemini.ask(history).text
    del part["thought_signature"]
    assert refusal(gemini, history) == ("missing_signature", 400)
    assert gemini.ask([*history, gemini.user("next")]).calls
    assert gemini.ask(history, model="gemini-2.5-flash").text


def test_an_interaction_needs_the_thought_before_a_call(connect, refusal, after):
    client = connect("interactions")
    go, _, call = after(client, CALLS[0])
    assert refusal(client, [go, call, client.result(CALLS[0], "3")]) == ("missing_signature", 400)


def test_a_gemini_cache_serves_until_it_is_deleted(stand_in, connect, refusal):
    gemini = connect("gemini")
    config = {"contents": [gemini.user("old")], "system_instruction": "Be brief.", "ttl": "60s"}
    name = gemini.client.caches.create(model=MODELS["gemini"], config=config).name
    with stand_in.script(["fine"]) as script:
        gemini.ask([gemini.user("new")], cached_content=name)
    assert (script.requests[0].system, script.requests[0].entries) == (
        "Be brief.",
        [User("old"), User("new")],
    )
    gemini.client.caches.delete(name=name)
    assert refusal(gemini, [gemini.user("new")], cached_content=name) == ("unknown_cache", 403)
