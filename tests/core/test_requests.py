"""Bad requests, and very large ones."""

import json

import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.core.conftest import custom
from tests.harness import error_info, refused

MIB = 1 << 20

BAD_STARTS = [
    ("input", {"text": ""}),
    ("session_id", {"session_id": "a\nb"}),
    ("session_id", {"session_id": "", "run_id": "r"}),
    ("run_id", {"run_id": "x" * 257}),
    ("agent", {"agent": ""}),
    ("on_busy", {"on_busy": 99}),
    ("on_disconnect", {"on_disconnect": 99}),
    ("disconnect_grace", {"disconnect_grace": {"seconds": -1}}),
    ("limits.timeout", {"limits": {"timeout": {"seconds": 0}}}),
    ("limits.max_cost_usd", {"limits": {"max_cost_usd": float("nan")}}),
    ("labels", {"labels": {str(index): "" for index in range(33)}}),
    ("input.text", {"text": "x" * (3 * MIB + 1)}),
    ("input", {"text": "x" * 2 * MIB, "data_json": json.dumps("x" * 2 * MIB)}),
    ("input.state_json", {"state_json": "[1]"}),
    ("input.state_json", {"state_json": '{"a": NaN}'}),
    ("input.data_json", {"data_json": "[" * 100_000 + "]" * 100_000}),
    ("input.files[0].name", {"files": [pb.File(name="a\0")]}),
    ("input.resume", {"resume": [pb.ResumeEntry(interrupt_id="i", status=1)]}),
    ("input", {"text": "", "resume": [pb.ResumeEntry(interrupt_id="i" * 200)] * 20_000}),
    ("input.resume[0].status", {"text": "", "resume": [pb.ResumeEntry(interrupt_id="i")]}),
]


@pytest.mark.parametrize(("field", "fields"), BAD_STARTS, ids=[field for field, _ in BAD_STARTS])
def test_a_bad_start_names_its_field(api, session, field, fields):
    info = refused(api.start, **{"session_id": session, "text": "hi", **fields})
    assert (info.reason, info.metadata["field"]) == ("INVALID_FIELD", field)
    assert refused(api.session, session).reason == "SESSION_NOT_FOUND"


@pytest.mark.parametrize(
    ("method", "field", "fields"),
    [
        ("Cancel", "session_id", {}),
        ("Cancel", "grace", {"session_id": "s", "grace": {"seconds": 10**9}}),
        ("Rewind", "target", {"session_id": "s"}),
        ("Rewind", "to_run_id", {"session_id": "s", "to_run_id": ""}),
        ("ExecuteRun", "start.input", {}),
        ("ListRuns", "page_token", {"page_token": "é, not a token"}),
        ("ListRuns", "status", {"status": 99}),
        ("ListSessions", "user_id", {"user_id": "\0"}),
        ("GetSession", "session_id", {}),
    ],
)
def test_other_bad_requests_name_their_field(api, method, field, fields):
    assert refused(getattr(api, method), **fields).metadata["field"] == field


def test_bytes_that_are_no_request_are_refused(api):
    with pytest.raises(grpc.RpcError) as caught:
        api.channel.unary_unary("/runcontrol.v1.RunControl/Cancel")(b"\x0a\x02\xff\xfe")
    assert error_info(caught.value).reason == "INVALID_FIELD"


def test_half_a_surrogate_pair_at_the_very_end_is_not_called_truncation(api, session):
    for text, cause in (r'{"a":"\ud83d"}', "surrogate"), ('{"a":"', "truncated"):
        with pytest.raises(grpc.RpcError, match=cause):
            api.run(session, data_json=text)


def test_brackets_inside_strings_are_not_nesting(api, session):
    assert api.run(session, "hi", data_json=json.dumps(['\\"[' * 1000])).text == "echo: hi"


def test_a_file_of_32_mib_goes_in_and_comes_back(api, session):
    data = bytes(range(256)) * (32 * MIB // 256)
    stream = api.run(session, script(["files"]), files=[pb.File(name="big", data=data)])
    assert custom(stream, "files") == [[["big", len(data)]]]
    assert api.blob(session, stream.of("run_accepted")[0].files[0].blob_id) == data


def test_large_output_reaches_a_stock_client_whole(api, session):
    """The client refuses any response over 4 MiB."""
    text = script(["say_long", "\U0001f600", 2 * MIB], ["large_tool", 5 * MIB], ["output", "o"])
    stream = api.run(session, text)
    assert stream.text == "\U0001f600" * 2 * MIB
    assert json.loads(api.blob(session, stream.of("tool_result")[0].result_blob.blob_id)) == "x" * 5 * MIB
    assert api.watch(session, stream.run_id).finish() == stream.run
    assert (
        "".join(message.text for message in api.messages(session) if message.role == pb.ROLE_ASSISTANT)
        == stream.text
    )
    response = api.ExecuteRun(start={"session_id": session, "run_id": stream.run_id, "input": {"text": text}})
    rest = api.ListMessages(session_id=session, run_id=stream.run_id, page_token=response.next_page_token)
    assert rest.messages[0].role == pb.ROLE_ASSISTANT


def test_state_holds_a_bounded_number_of_keys(api, session):
    full = json.dumps(dict.fromkeys(map(str, range(10_000))))
    run = api.run(session, script(["set", "0", 1], ["set", "new", 1]), state_json=full).run
    assert (run.failure.code, api.state(session)["0"]) == ("LIMIT_EXCEEDED", 1)
    assert refused(api.start, session, "hi", state_json='{"new": 1}').reason == "INVALID_FIELD"


def test_state_past_its_limit_is_refused_and_the_rest_is_kept(api, session):
    api.run(session, "hi", state_json=json.dumps({"a": "x" * 2 * MIB}))
    more = "x" * (MIB + 100)
    assert refused(api.start, session, "hi", state_json=json.dumps({"b": more})).reason == "INVALID_FIELD"
    assert api.run(session, script(["set", "b", more])).run.failure.code == "LIMIT_EXCEEDED"
    assert list(api.state(session)) == ["a"]


def test_a_session_lists_the_current_version_of_each_artifact_by_name(api, session):
    saves = [["save", name, text] for name, text in ["b1", "d1", "a1", "c1", ("b", "22")]]
    api.run(session, script(*saves, ["delete", "d"]))
    listed = api.Cancel(session_id=session).session.artifacts
    assert [(artifact.name, artifact.size) for artifact in listed] == [("a", 1), ("b", 2), ("c", 1)]
