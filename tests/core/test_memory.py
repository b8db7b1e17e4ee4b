"""Large requests and slow clients take bounded memory, and keep nobody else out."""

import base64
import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from runcontrol.v1 import run_control_pb2 as api
from tests.agents.scripted import script
from tests.core import floods
from tests.core.floods import MIB, PREFIX, SIGNED_IN, Callers, agui, execute, frame, peak, start
from tests.harness import eventually, new_id

SIZE = 31 * MIB


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """One with the default budgets, and one whose budgets are soon used up."""
    folder = tmp_path_factory.mktemp("memory")
    with floods.serve(folder) as usual, floods.serve(folder, "--max-in-flight", "16") as small:
        yield usual, small
        assert all("failed" not in server.log and "ASGI" not in server.log for server in (usual, small))


@pytest.fixture
def callers(servers):
    peak(servers[0])
    return Callers(servers[0])


@pytest.fixture
def cramped(servers):
    return Callers(servers[1])


def test_uploads_without_a_token_are_refused_unread(callers):
    before, request = peak(callers.server), execute(SIZE)
    assert callers.grpc_flood(30, "ExecuteRun", request, {}) == {"UNAUTHENTICATED": 30}
    assert callers.http_flood(8, "ExecuteRun", request, "proto", {}) == {401: 8}
    assert peak(callers.server) < before + 20


def test_uploads_take_turns_or_are_refused_while_small_calls_go_on(callers):
    request, waits = execute(SIZE), SIGNED_IN | {"runcontrol-large-request": "1"}
    with ThreadPoolExecutor() as threads:
        hasty = threads.submit(callers.grpc_flood, 8, "ExecuteRun", request)
        Callers(callers.server).small_calls()
        assert {"OK"} <= hasty.result().keys() <= {"OK", "RESOURCE_EXHAUSTED"}
        patient = threads.submit(callers.grpc_flood, 3, "ExecuteRun", request, waits)
        Callers(callers.server).small_calls()
        assert patient.result() == {"OK": 3}
    assert callers.http_flood(2, "ExecuteRun", request) == {200: 2}
    assert peak(callers.server) < 512


def test_a_run_gives_back_the_room_of_its_request_while_it_goes_on(cramped):
    hang, size = script(["emit", "hanging"], ["hang"]), 8 * MIB
    with ExitStack() as stack:
        stack.callback(cramped.call("ExecuteRun", execute(size, text=hang)).cancel)
        stack.callback(cramped.stream("StartRun", start(size, hang)).cancel)
        stack.callback(cramped.post("ExecuteRun", execute(size, text=hang)).close)
        stack.callback(cramped.post("StartRun", frame(start(size, hang)), "connect+proto").close)

        def active():
            runs = api.ListRunsResponse.FromString(cramped.call("ListRuns", b"").result()).runs
            return [run for run in runs if not run.HasField("end_time")]

        eventually(lambda: len(active()) == 4)


def test_an_agui_run_gives_back_the_room_of_its_files_and_still_restates_them(cramped):
    data = base64.b64encode(bytes(6 * MIB)).decode()
    photo = {"type": "image", "source": {"type": "data", "value": data, "mimeType": "image/png"}}
    text = {"type": "text", "text": script(["emit", "hanging"], ["hang"])}
    message, threads = {"id": "m", "role": "user", "content": [text, photo]}, [new_id() for _ in range(5)]
    with ExitStack() as stack:
        for thread_id in threads:
            connection = cramped.post("/agui/agent", agui(thread_id, message), "json")
            stack.callback(connection.close)
            response = connection.getresponse()
            assert response.status == 200
            assert any(b"hanging" in line for line in response)
        # A request that has a message left unrun gets the conversation restated when its stream closes.
        second = {"id": "n", "role": "user", "content": "hi"}
        connection = cramped.post("/agui/agent", agui(thread_id := new_id(), message, second), "json")
        stack.callback(connection.close)
        response = connection.getresponse()
        assert any(b"hanging" in line for line in response)
        cramped.call("Cancel", api.CancelRequest(session_id=thread_id).SerializeToString()).result()
        snapshots = [json.loads(line[5:]) for line in response if b"MESSAGES_SNAPSHOT" in line]
    assert snapshots[-1]["messages"][0]["content"] == [text, photo]


def test_a_call_that_takes_no_upload_refuses_one_even_if_it_is_compressed(callers):
    request = api.CancelRequest(session_id="a", reason="x" * MIB).SerializeToString()
    assert callers.call("Cancel", request).details() == "request is over 64 KiB"
    assert callers.call("/grpc.health.v1.Health/Check", request, {}).details() == "request is over 64 KiB"
    zipped = SIGNED_IN | {"content-encoding": "gzip"}
    assert callers.status("Cancel", gzip.compress(request), headers=zipped) == 400


def test_headers_without_end_are_refused(callers):
    address = urlsplit(callers.server.http)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nx: " + b"x" * (64 << 10))
        assert connection.recv(100).startswith(b"HTTP/1.1 431")


def test_stalled_grpc_senders_keep_nobody_out(cramped):
    done = threading.Event()

    def nothing():
        done.wait()
        yield from ()

    with ExitStack() as stack:
        stack.callback(done.set)
        for method in ["ExecuteRun"] * 10 + ["Cancel"] * 4:
            invoke = cramped.channel.stream_unary(f"{PREFIX}/{method}")
            stack.callback(invoke.future(nothing(), metadata=list(SIGNED_IN.items())).cancel)
        cramped.small_calls()
        assert cramped.call("ExecuteRun", execute(MIB)).result()


def test_stalled_http_clients_lose_their_room_to_those_who_wait(cramped):
    blob = cramped.blob(12)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        sender = cramped.post("ExecuteRun", b"x", length=SIZE)
        stack.callback(sender.close)
        for reader in stack.enter_context(cramped.unread(7, "connect", "ReadBlob", blob)):
            reader.sock.recv(1, socket.MSG_PEEK)
        cramped.small_calls()
        upload = threads.submit(cramped.status, "ExecuteRun", execute(MIB))
        assert sum(map(len, cramped.stream("ReadBlob", blob))) > 12 * MIB
        assert (upload.result(), sender.getresponse().status) == (200, 429)


def test_readers_that_wait_for_room_get_every_event_once(cramped):
    session_id = cramped.conversation(5)
    run = cramped.run(["say", "end"], session_id=session_id)

    def sequences(_):
        found, stream = [], cramped.stream("Watch", api.WatchRequest(session_id=session_id))
        for response in map(api.WatchResponse.FromString, stream):
            found += response.events
            if response.run_id == run.run_id and found[-1].HasField("run_ended"):
                stream.cancel()
                break
        return tuple(event.sequence for event in found)

    with ThreadPoolExecutor(20) as threads:
        (seen,) = set(threads.map(sequences, range(20)))
    assert seen == tuple(range(1, len(seen) + 1))
    listing = api.ListMessagesRequest(session_id=session_id).SerializeToString()
    assert cramped.grpc_flood(20, "ListMessages", listing) == {"OK": 20}
    statuses = cramped.http_flood(6, "/agui/agent", agui(session_id), "json")
    assert {200} <= statuses.keys() <= {200, 429}


def test_a_conversation_too_long_for_a_snapshot_still_takes_new_messages(callers):
    session_id = callers.conversation(33)
    message = {"id": "new", "role": "user", "content": "hi"}
    statuses = [callers.status("/agui/agent", agui(session_id, *given), "json") for given in ([], [message])]
    assert statuses == [400, 200]
