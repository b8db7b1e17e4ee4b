"""What every adapter relies on: streaming modes, settings, denials, usage, files and providers' errors."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from genai_prices import Usage, calc_price

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from tests.agents.scripted import script
from tests.core.conftest import custom, hanging, prompt, texts
from tests.harness import ROOT, Api, answer, refused

TOKENS, MESSAGES = rpc.STREAMING_TOKENS, rpc.STREAMING_MESSAGES
TARGETS = [f"tests.agents.drafting:{name}" for name in ("agent", "careful", "ask_provider")]
ENV = {"PYTHONPATH": str(ROOT), "OPENAI_API_KEY": "", "GOOGLE_API_KEY": "", "GEMINI_API_KEY": ""}


@pytest.fixture(scope="module")
def api(serve_agents):
    return Api(serve_agents(*TARGETS, env=ENV).address, "agent")


def ledger_text(api, session):
    last = api.session(session).last_sequence
    watch = api.watch(session)
    watch.until(lambda event: event.sequence == last)
    watch.call.cancel()
    return str(watch.events)


def defaults(api):
    return {agent.name: agent.default_streaming for agent in api.ListAgents().agents}


# Streaming


def test_an_agent_that_checks_its_replies_sends_messages_unless_asked_for_tokens(api, session):
    assert defaults(api) == {"agent": TOKENS, "careful": MESSAGES, "ask_provider": TOKENS}
    steps = script(["say", "card 4111"], ["end_message", "card ****"])
    assert api.run(session, steps, agent="careful").text == "card ****"
    assert api.run(session, steps, agent="careful", streaming=TOKENS).text == "card 4111"


def test_execute_run_gives_messages_unless_asked_for_tokens(api, session):
    for streaming, streams_tokens in (0, False), (TOKENS, True):
        start = {"session_id": session, "agent": "agent", "streaming": streaming}
        run = api.ExecuteRun(start={**start, "input": {"text": script(["mode"])}}).run
        watch = api.watch(session, run.run_id)
        watch.finish()
        assert custom(watch, "streams_tokens") == [streams_tokens]


def test_nothing_unchecked_reaches_the_ledger_in_messages_mode(api, session):
    steps = [["say", "x", 9], ["think", "hm"], ["withdraw"], ["think", "so"], ["say", "y", 9]]
    stream = hanging(api, session, *steps, ["end_message", "checked"], ["say", "z", 9], streaming=MESSAGES)
    api.Cancel(session_id=session)
    assert stream.finish().status == pb.RUN_STATUS_CANCELLED
    api.run(session, script(["say", "w", 9], ["fail"]), streaming=MESSAGES)
    assert [delta.text for delta in stream.of("text_delta")] == ["so", "checked"]
    assert ledger_text(api, session).count("text_delta") == 2


@pytest.mark.parametrize("ending", [[], [["finish"]], [["ask"]]])
def test_a_message_that_is_open_when_the_agent_returns_is_sent_whole(api, session, ending):
    stream = api.run(session, script(["say", "ab", 3], *ending), streaming=MESSAGES)
    assert [delta.text for delta in stream.of("text_delta")] == ["ababab"]
    assert [ended.incomplete for ended in stream.of("message_ended")] == [False]


@pytest.mark.parametrize("streaming", [TOKENS, MESSAGES])
def test_a_withdrawn_attempt_is_in_neither_the_transcript_nor_the_next_prompt(api, session, streaming):
    steps = script(["say", "It is 41."], ["withdraw"], ["tool", "check"], ["say", "It is 42."])
    stream = api.run(session, steps, streaming=streaming)
    assert texts(api, session)[1:] == ["", "", "It is 42."]
    assert [message[1] for message in prompt(api, session)["history"][1:]] == ["", "", "It is 42."]
    assert sum(ended.withdrawn for ended in stream.of("message_ended")) == (streaming == TOKENS)


def test_a_queued_or_joined_run_keeps_its_mode_and_settings(api, session):
    first = hanging(api, session)
    steps = script(["mode"], ["settings"])
    same = {"settings_json": '{"model":"small"}', "on_busy": rpc.ON_BUSY_ENQUEUE}
    queued = api.start(session, steps, streaming=MESSAGES, **same)
    queued.until("run_accepted")
    joined = api.start(session, steps, run_id=queued.run_id, streaming=TOKENS, **same)
    joined.until("run_accepted")
    api.Cancel(session_id=session, run_id=first.run_id)
    api.ReleaseQueue(session_id=session)
    joined.finish()
    assert custom(joined, "streams_tokens") == [False]
    assert custom(joined, "settings") == [{"model": "small"}]


def test_the_operator_chooses_the_default_mode_and_the_settings_of_end_users(serve_agents, tmp_path, session):
    token = "a-token-that-is-long-enough-for-an-end-user"
    digest = hashlib.sha256(token.encode()).hexdigest()
    (tmp_path / "auth.toml").write_text(
        f'[[caller]]\nname = "ada"\nuser_id = "ada"\ntoken_sha256 = "{digest}"\n'
    )
    options = "--streaming", "tokens", "--user-setting", "tone", "--auth-file", tmp_path / "auth.toml"
    stub = Api(serve_agents(*TARGETS, *options, env=ENV).address).stub
    metadata = [("authorization", f"Bearer {token}")]

    def start(settings):
        input = pb.Input(text=script(["mode"], ["settings"]), settings_json=json.dumps(settings))
        request = rpc.StartRunRequest(session_id=session, agent="careful", input=input)
        events = [
            event for response in stub.StartRun(request, metadata=metadata) for event in response.events
        ]
        return [json.loads(event.custom.value_json) for event in events if event.HasField("custom")]

    agents = stub.ListAgents(rpc.ListAgentsRequest(), metadata=metadata).agents
    assert {agent.default_streaming for agent in agents} == {TOKENS}
    assert start({"tone": "dry"}) == [True, {"tone": "dry"}]
    assert refused(start, {"tone": "dry", "model": "large"}).reason == "PERMISSION_DENIED"


# Settings and input


def test_settings_last_for_their_turn_and_are_not_state(api, session):
    first = api.run(session, script(["settings"], ["ask"]), settings_json='{"n":1}', streaming=MESSAGES)
    resumed = api.run(session, resume=[answer(first.run.interrupts[0], "yes")])
    assert custom(resumed, "streams_tokens") == [True]
    again = api.run(session, replace_run_id=first.run_id)
    edited = api.run(session, script(["settings"]), replace_run_id=again.run_id)
    changed = api.run(session, replace_run_id=edited.run_id, settings_json='{"n":2}')
    later = api.run(session, script(["settings"]))
    seen = [custom(stream, "settings")[0] for stream in (first, resumed, again, edited, changed, later)]
    assert seen == [*[{"n": 1}] * 4, {"n": 2}, {}]
    assert api.state(session) == {}


RESERVED = [
    "thread_id",
    "checkpoint_id",
    "checkpoint_ns",
    "user_id",
    "session_id",
    "__pregel_send",
    "langgraph_auth_user",
]


@pytest.mark.parametrize(
    "settings",
    [
        "[]",
        "{",
        *(json.dumps({key: "x"}) for key in RESERVED),
        pytest.param(json.dumps({"a": "x" * 2**18}), id="large"),
    ],
)
def test_settings_that_are_no_object_or_name_a_user_session_or_checkpoint_are_refused(api, session, settings):
    assert (
        refused(api.start, session, "[]", settings_json=settings).metadata["field"] == "input.settings_json"
    )


def test_a_blank_input_is_refused(api, session):
    assert refused(api.start, session, " \n\u00a0").metadata["field"] == "input"
    assert refused(api.start, session, settings_json="{}").metadata["field"] == "input"
    assert refused(api.start, session, "[]", streaming=9).metadata["field"] == "streaming"


def test_a_denials_reason_reaches_the_agent_and_the_calls_result(api, session, path):
    (interrupt,) = api.run(session, script(["gate", path])).run.interrupts
    wrong = [answer(interrupt, {"approved": False, "reason": 5})]
    assert refused(api.start, session, resume=wrong).reason == "RESUME_PAYLOAD_INVALID"
    stream = api.run(session, resume=[answer(interrupt, {"approved": False, "reason": "over budget"})])
    ((reason, refusal),) = custom(stream, "refusals")[0]
    assert reason == "over budget" and refusal.endswith("reason: over budget")
    assert prompt(api, session)["history"][-1][3] == ["not_run", {"error": refusal}]


def test_half_a_surrogate_pair_is_replaced_and_the_rest_is_kept(api, session):
    stream = api.run(session, script(["halves"]))
    assert json.loads(stream.of("tool_result")[0].result_json) == {"files": ["report-?.txt"], "count": 1}
    assert (stream.text, stream.run.output_json) == ("Done ?", '["?"]')


def test_a_text_file_reads_the_same_in_each_encoding(api, session):
    encodings = "utf-8", "utf-8-sig", "utf-16", "cp1252"
    files = [pb.File(name="a", media_type="text/csv", data="José,Köln".encode(name)) for name in encodings]
    files.append(pb.File(name="b", media_type="image/png", data=b"\x89PNG"))
    assert custom(api.run(session, script(["read"]), files=files), "read") == [[*["a:\nJosé,Köln"] * 4, None]]


def test_only_files_that_a_provider_refused_before_it_answered_are_left_out(api, session):
    def file(name):
        return [pb.File(name=name, media_type="image/png", data=b"png")]

    api.run(session, script(["refused", 400, "API_KEY_INVALID"]), files=file("wrong key"))
    api.run(session, script(["say", "I see"], ["refused", 400]), files=file("answered"))
    hanging(api, session, files=file("cut off"))
    api.Cancel(session_id=session)
    api.run(session, script(["refused", 400]), files=file("refused"))
    api.run(session, script(["say", "\n\n"], ["refused", 429]), files=file("rate limit"))
    stream = api.run(session, script(["repair"]))
    assert [note.split("'")[1] for note in custom(stream, "notes")[0]] == ["cut off", "refused"]
    assert custom(stream, "kept") == [["wrong key", "answered", "rate limit"]]
    assert custom(stream, "unfinished") == [["I see"]]


def test_a_mirror_stores_each_change_of_value_or_type_and_nothing_else(api, session):
    versions = {"a": 1, "b": 0}, {"a": 1, "b": 0}, {"a": True, "b": 0}, {"a": 1.0, "b": 0}, {"a": 1.0}
    changes = api.run(session, script(["mirror", *versions])).of("state_changed")
    assert [change.set_json for change in changes] == ['{"a":1,"b":0}', '{"a":true}', '{"a":1.0}', "{}"]
    assert api.state(session) == {"a": 1.0}


# Usage

CLAUDE, LLAMA = "claude-sonnet-4-5", "llama-3.3-70b-versatile"
ON_BEDROCK = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"


@pytest.mark.parametrize(
    ("given", "model", "provider", "counts"),
    [
        ({"model": CLAUDE, "cache_write_tokens": 700}, CLAUDE, "anthropic", {"cache_write_tokens": 700}),
        (
            {"model": CLAUDE, "cache_write_tokens": 700, "details": {"cache_write_1h_tokens": 700}},
            CLAUDE,
            "anthropic",
            {"cache_write_tokens": 700, "cache_write_1h_tokens": 700},
        ),
        ({"model": CLAUDE, "details": {"output_reasoning_tokens": 999}}, CLAUDE, "anthropic", {}),
        ({"model": CLAUDE, "provider": "openai"}, CLAUDE, "anthropic", {}),
        (
            {"model": "models/gemini-2.5-pro", "cached_tokens": 9},
            "gemini-2.5-pro",
            "google",
            {"cache_read_tokens": 9},
        ),
        ({"model": ON_BEDROCK}, ON_BEDROCK, "aws", {}),
        ({"model": f"bedrock/converse/{ON_BEDROCK}"}, ON_BEDROCK, "aws", {}),
        ({"model": f"groq/{LLAMA}"}, LLAMA, "groq", {}),
        ({"model": LLAMA, "provider": "groq"}, LLAMA, "groq", {}),
        (
            {"model": LLAMA, "provider": "openai", "provider_url": "https://api.groq.com/openai/v1"},
            LLAMA,
            "groq",
            {},
        ),
    ],
)
def test_a_call_costs_what_genai_prices_gives_for_its_full_usage(
    api, session, given, model, provider, counts
):
    totals = {"input_tokens": 1000, "output_tokens": 50}
    expected = calc_price(Usage(**totals, **counts), model, provider_id=provider).total_price
    assert api.run(session, script(["usage", totals | given])).run.usage.cost_usd == float(expected)


@pytest.mark.parametrize("limits", [{"max_tokens": 100}, {"max_cost_usd": 1}])
def test_a_call_without_usage_fails_only_a_run_that_has_a_limit(api, session, limits):
    failure = api.run(session, script(["unknown_usage"], ["hang"]), limits=limits).run.failure
    assert failure.code == "LIMIT_EXCEEDED" and "'quiet' reported no usage" in failure.message
    run = api.run(session, script(["spend", 1, 1, CLAUDE], ["unknown_usage"])).run
    assert run.status == pb.RUN_STATUS_COMPLETED and not run.usage.HasField("cost_usd")


# Providers' errors

QUOTE = "sk-secret: my private prompt"
ERRORS = {
    "quota": (429, {"message": QUOTE, "code": "insufficient_quota"}),
    "long": (400, {"message": QUOTE, "code": "context_length_exceeded"}),
    "gemini-key": (400, {"message": QUOTE, "details": [{"reason": "API_KEY_INVALID"}]}),
    "mid-stream": (200, {"message": QUOTE, "type": "overloaded_error"}),
}


class Refusing(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        name = self.path.split("/")[1]
        status, error = ERRORS.get(name) or (int(name), {"message": QUOTE})
        body = json.dumps({"error": error})
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if status == 200 else "application/json")
        self.end_headers()
        self.wfile.write((f"event: error\ndata: {body}\n\n" if status == 200 else body).encode())


@pytest.fixture(scope="module")
def address_of():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server, socket.socket() as not_listening:
        threading.Thread(target=server.serve_forever).start()
        not_listening.bind(("127.0.0.1", 0))
        closed = not_listening.getsockname()[1]
        yield lambda error: f"http://127.0.0.1:{closed if error == 'closed' else server.server_port}/{error}"
        server.shutdown()


@pytest.mark.parametrize(
    ("client", "error", "reason", "status", "retryable"),
    [
        ("openai", "401", "BAD_KEY", 401, False),
        ("openai", "429", "RATE_LIMITED", 429, True),
        ("openai", "quota", "NO_QUOTA", 429, False),
        ("openai", "long", "TOO_LARGE", 400, False),
        ("openai", "closed", "NO_CONNECTION", 0, True),
        ("anthropic", "400", "REQUEST_REFUSED", 400, False),
        ("anthropic", "529", "PROVIDER_FAILED", 529, True),
        ("anthropic", "mid-stream", "PROVIDER_FAILED", 0, True),
        ("gemini", "gemini-key", "BAD_KEY", 400, False),
        ("gemini", "404", "UNKNOWN_MODEL", 404, False),
        ("gemini", "closed", "NO_CONNECTION", 0, True),
        ("pydantic-ai", "403", "NOT_ALLOWED", 403, False),
    ],
)
def test_a_providers_error_says_what_is_wrong_and_quotes_nothing(
    api, session, address_of, client, error, reason, status, retryable
):
    data = json.dumps([client, address_of(error), "sk-secret"])
    failure = api.run(session, agent="ask_provider", data_json=data).run.failure
    assert (failure.code, failure.reason) == ("PROVIDER_ERROR", reason)
    assert (failure.http_status, failure.retryable) == (status, retryable)
    assert "secret" not in failure.message and "private" not in failure.message


def test_a_missing_key_is_a_bad_key(api, session, address_of):
    data = json.dumps(["gemini", address_of("401"), None])
    assert api.run(session, agent="ask_provider", data_json=data).run.failure.reason == "BAD_KEY"


@pytest.mark.parametrize("error", ["401", "closed"])
def test_another_services_error_is_the_agents_own(api, session, address_of, error):
    data = json.dumps(["httpx", address_of(error), ""])
    assert api.run(session, agent="ask_provider", data_json=data).run.failure.code == "AGENT_ERROR"
