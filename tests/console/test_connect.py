import base64
import json
import re
import socket
import struct
import subprocess

import grpc
import httpx
import pytest
from connectrpc.client import ConnectClientSync
from connectrpc.compat import google_protobuf_binary_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from google.rpc import error_details_pb2

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from runcontrol_server.contract import limits
from tests.agents.scripted import script
from tests.harness import ROOT, require

SERVICE = rpc.DESCRIPTOR.services_by_name["RunControl"]
HANG = script(["say", "working"], ["hang"])


def envelope(request):
    data = json.dumps(request).encode()
    return struct.pack(">BI", 0, len(data)) + data


def unwrap(data):
    while data:
        end = 5 + int.from_bytes(data[1:5])
        yield json.loads(data[5:end])
        data = data[end:]


def start(session, text, **fields):
    return {"sessionId": session, "runId": "r", "agent": "agent", "input": {"text": text}, **fields}


def reason(error):
    return error["details"][0]["debug"]["reason"]


@pytest.fixture(scope="module")
def server(deployments):
    return deployments("sqlite").servers[0]


@pytest.fixture(scope="module")
def api(deployments):
    return deployments("sqlite").api("agent")


@pytest.fixture(scope="module")
def http(server):
    base, headers = f"{server.http}/{SERVICE.full_name}/", {"content-type": "application/json"}
    with httpx.Client(base_url=base, headers=headers, timeout=60, trust_env=False) as client:
        yield client


def streamed(http, method, request, **headers):
    headers["content-type"] = "application/connect+json"
    return list(unwrap(http.post(method, content=envelope(request), headers=headers).content))


# LiveRun needs gRPC, and WatchEndings answers an empty request with a stream that never ends.
ALIKE = [method for method in SERVICE.methods if method.name not in ("LiveRun", "WatchEndings")]


@pytest.mark.parametrize("method", ALIKE, ids=lambda method: method.name)
def test_every_rpc_answers_an_empty_request_as_grpc_does(http, api, method):
    try:
        answer, expected = getattr(api, method.name)(), None
        if method.server_streaming:
            next(answer)
    except grpc.RpcError as error:
        expected = error.code().name.lower(), error.details()
    if method.server_streaming:
        error = streamed(http, method.name, {})[-1]["error"]
    else:
        response = http.post(method.name, json={})
        error = response.is_error and response.json()
    assert ((error["code"], error["message"]) if error else None) == expected


def test_a_stream_gives_the_run_as_json(http, session):
    *responses, end = streamed(http, "StartRun", start(session, "héllo ✓"))
    events = [event for response in responses for event in response["events"]]
    assert [event["sequence"] for event in events] == [str(index + 1) for index in range(len(events))]
    assert [event["textDelta"]["text"] for event in events if "textDelta" in event] == ["echo: héllo ✓"]
    assert events[-1]["runEnded"]["status"] == "RUN_STATUS_COMPLETED"
    assert end == {}


def test_a_stock_client_streams_protobuf_and_reads_a_typed_error(server, session):
    method = MethodInfo(
        name="StartRun",
        service_name=SERVICE.full_name,
        input=rpc.StartRunRequest,
        output=rpc.StartRunResponse,
        idempotency_level=IdempotencyLevel.UNKNOWN,
        stream_type=StreamType.SERVER_STREAM,
    )
    request = rpc.StartRunRequest(session_id=session, agent="agent", input={"text": "hi"})
    with ConnectClientSync(server.http, codec=google_protobuf_binary_codec()) as client:
        *_, last = client.execute_server_stream(request=request, method=method)
        assert last.events[-1].run_ended.status == pb.RUN_STATUS_COMPLETED
        request.agent = "echo"
        with pytest.raises(ConnectError) as caught:
            list(client.execute_server_stream(request=request, method=method))
    info = error_details_pb2.ErrorInfo.FromString(caught.value.details[0].message_bytes)
    assert (caught.value.code.name, info.reason) == ("FAILED_PRECONDITION", "AGENT_MISMATCH")


@pytest.mark.parametrize("method", ["StartRun", "ExecuteRun"])
def test_a_dropped_request_stops_its_run(http, api, session, method):
    api.CreateSession(session_id=session, agent="agent")
    watch, url = api.watch(session), http.base_url
    kind, body = "connect+json", envelope(start(session, HANG))
    if method == "ExecuteRun":
        kind, body = "json", json.dumps({"start": start(session, HANG)}).encode()
    head = f"POST {url.path}{method} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/{kind}\r\n"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        watch.until("run_started")
    assert watch.until("run_ended").run_ended.stop.cause == pb.STOP_CAUSE_DISCONNECTED


@pytest.mark.parametrize("method", ["StartRun", "ExecuteRun"])
def test_a_deadline_stops_the_run_as_a_timeout(http, api, session, method):
    api.CreateSession(session_id=session, agent="agent")
    request, deadline = start(session, HANG), {"connect-timeout-ms": "700"}
    if method == "StartRun":
        error = streamed(http, method, request, **deadline)[-1]["error"]
    else:
        error = http.post(method, json={"start": request}, headers=deadline).json()
    assert error["code"] == "deadline_exceeded"
    assert api.watch(session).until("run_ended").run_ended.stop.cause == pb.STOP_CAUSE_TIMEOUT


def test_an_error_has_its_http_status_and_readable_details(http):
    missing = http.post("GetSession", json={"session_id": "nobody"})
    assert (missing.status_code, reason(missing.json())) == (404, "SESSION_NOT_FOUND")
    invalid = http.post("GetSession", json={})
    assert invalid.status_code == 400
    assert invalid.json()["details"][1]["debug"]["fieldViolations"][0]["field"] == "session_id"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"sessionId": "s", "runID": "r"}', 'no field named "runID"'),
        (b'{"sessionId": 3}', "sessionId"),
        (b'{"sessionId": "\\ud800"}', "surrogate"),
        (b'{"\\ud800": 1}', "not a valid CancelRequest"),
        (b'{"sessionId": "\xff"}', "utf-8"),
        (b'{"sessionId": ', "Expecting value"),
        (b"[]", "must be a JSON object"),
        (b"", "must be a JSON object"),
        (b'{"reason": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "not a valid CancelRequest"),
        (b'{"reason": [' + b'"",' * 1_000_000, "128 KiB of JSON outside its strings"),
        (b'{"reason": "' + b'\\"' * 1_000_000, "Unterminated string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_is_refused_with_its_cause(http, body, cause):
    error = http.post("Cancel", content=body).json()
    assert reason(error) == "INVALID_FIELD"
    assert cause in error["message"]


def test_json_may_start_with_a_byte_order_mark(http):
    assert http.post("ListAgents", content="{}".encode("utf-8-sig")).is_success


@pytest.mark.parametrize("data", ["data:text/plain;base64,aGVsbG8h", "hello, my world!!", "aGk=aGk="])
def test_a_file_that_is_not_base64_is_refused_rather_than_garbled(http, session, data):
    request = start(session, "", input={"files": [{"name": "empty"}, {"data": data}]})
    unary = http.post("ExecuteRun", json={"start": request}).json()
    for error in unary, streamed(http, "StartRun", request)[-1]["error"]:
        assert "files[1].data is not base64" in error["message"]


def test_base64_may_be_wrapped_or_url_safe(http, api, session):
    data = bytes(range(256))
    forms = base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")
    files = [{"data": form.decode()} for form in forms]
    http.post("ExecuteRun", json={"start": start(session, "", input={"files": files})})
    assert [api.blob(session, blob.blob_id) for blob in api.messages(session)[0].files] == [data, data]


@pytest.mark.parametrize(
    ("method", "status", "cause"), [("cancel", 404, "no RPC 'cancel'"), ("StartRun", 415, "connect+json")]
)
def test_a_misspelt_rpc_or_a_plain_post_to_a_stream_says_why(http, method, status, cause):
    response = http.post(method, json={})
    assert response.status_code == status and cause in response.text


def test_bad_protobuf_is_refused(http):
    response = http.post("Cancel", content=b"\xff", headers={"content-type": "application/proto"})
    assert reason(response.json()) == "INVALID_FIELD"


def test_json_takes_as_large_a_file_as_grpc_and_no_larger(http, api, session):
    def send(size):
        file = {"name": "big", "data": base64.b64encode(bytes(size)).decode()}
        return http.post("ExecuteRun", json={"start": start(session, "", input={"files": [file]})})

    assert send(limits.REQUEST + limits.MIB).json()["message"] == "request is over 32 MiB"
    assert send(limits.REQUEST).status_code == 200
    assert api.messages(session)[0].files[0].size == limits.REQUEST


def test_the_manuals_curl_commands_work(server):
    require("curl")
    manual = (ROOT / "docs" / "http.md").read_text()
    commands = "".join(re.findall(r"```sh\n(.*?)```", manual.partition("## JSON over HTTP")[2], re.DOTALL))
    commands = commands.replace("http://127.0.0.1:8080", server.http)
    output = subprocess.run(["bash", "-euc", commands], capture_output=True, check=True).stdout
    for shown in (
        b'"text": "hello there "',
        b'"rewoundRunIds": ["first"]',
        b"SESSION_NOT_FOUND",
        b'"runEnded"',
    ):
        assert shown in output


@pytest.mark.parametrize("path", ["/console", "/console/", "/console/index.html"])
def test_the_consoles_folder_leads_to_the_console(server, path):
    response = httpx.get(server.http + path, follow_redirects=True, trust_env=False)
    assert response.url.path == "/" and "<title>RunControl</title>" in response.text
