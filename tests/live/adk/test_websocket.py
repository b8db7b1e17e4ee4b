"""ADK's /run_live WebSocket, beside that of the real `adk api_server`."""

import base64
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from socket import create_connection
from unittest.mock import ANY
from urllib.parse import urlencode

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.auth.support import token_of, write_callers
from tests.harness import ROOT, Api, eventually, free_port, new_id
from tests.live.adk.conftest import CANCELLED, serve, wait_until_over
from tests.live.support import wait_for_writes
from tests.providers import File, Result, Say, User
from tests.providers.live import Media, Signal, Turns

AUDIO = b"\xfb\xff" * 320
BLOB = {"mime_type": "audio/pcm;rate=16000", "data": base64.b64encode(AUDIO).decode()}


@pytest.fixture(scope="module")
def real_adk(live_api, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("adk"), free_port()
    for name in "older", "brief":
        (folder / name).mkdir()
        (folder / name / "agent.py").write_text(f"from tests.live.adk.agents import {name} as root_agent")
    command = [
        sys.executable,
        "-m",
        "google.adk.cli",
        "api_server",
        "--no-reload",
        "--port",
        str(port),
        folder,
    ]
    env = os.environ | live_api.env() | {"HOME": str(folder), "PYTHONPATH": str(ROOT)}
    url = f"http://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None, "adk api_server did not start"
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_up, 180)
            yield url
        finally:
            process.kill()


def new_session(url, app="older", user="ann", headers=None):
    path = f"{url}/apps/{app}/users/{user}/sessions"
    session_id = httpx.post(path, json={}, headers=headers, trust_env=False).json()["id"]
    return {"app_name": app, "user_id": user, "session_id": session_id}


def own_id(query):
    return "/".join(query[name] for name in ("app_name", "user_id", "session_id"))


def dial(url, query, path="/run_live", **options):
    return connect(f"ws{url[4:]}{path}?{urlencode(query, doseq=True)}", proxy=None, **options)


def typed(text, **fields):
    return json.dumps({"content": {"parts": [{"text": text}]}, **fields})


def read_until(socket, field):
    events = [json.loads(socket.recv(30))]
    while field not in json.dumps(events[-1]):
        events.append(json.loads(socket.recv(30)))
    return events


def closing(socket):
    with suppress(ConnectionClosed):
        while True:
            socket.recv(30)
    return socket.close_code, socket.close_reason


def ending(url, query, *messages, **options):
    """The HTTP status of a refused handshake, or else the close code and its reason."""
    try:
        with dial(url, query, **options) as socket:
            for message in messages:
                socket.send(message)
            return closing(socket)
    except InvalidStatus as refusal:
        return refusal.response.status_code
    except ConnectionClosed as closed:
        return closed.rcvd.code, closed.rcvd.reason


def comparable(events):
    """The events of each kind. Between kinds, media overtakes the ledger's events."""
    kinds = {}
    for event in events:
        assert event.keys() >= {"id", "invocationId", "timestamp"}
        for name in "id", "invocationId", "timestamp", "modelVersion":
            event.pop(name, None)
        event.get("usageMetadata", {}).pop("candidatesTokensDetails", None)
        for part in event.get("content", {}).get("parts", []):
            part.get("functionCall", part.get("functionResponse", {})).pop("id", None)
        # ADK's value for this is an empty list or absent.
        event.pop("longRunningToolIds", None)
        content = event.get("content", {}).get("parts", [{}])[0]
        kinds.setdefault(str([sorted(event), sorted(content)]), []).append(event)
    return kinds


def spoken_conversation(url, stand_in):
    with dial(url, new_session(url) | {"proactive_audio": "true", "enable_affective_dialog": "1"}) as socket:
        model = stand_in.accept()
        socket.send(json.dumps({"blob": BLOB}))
        socket.send(json.dumps({"audio_stream_end": True}))
        assert [model.next(), model.next()] == [Media(BLOB["mime_type"], AUDIO), Signal("audioStreamEnd")]
        model.hear("I live")
        events = read_until(socket, "I live")
        model.hear(" in Oslo.")
        model.call("remember", city="Oslo")
        assert model.next() == Result(ANY, {"noted": "Oslo"})
        model.speak("Noted", AUDIO)
        # Pieces that come together may be joined, so each is read before the next is sent.
        # With this model ADK also ends a turn at the call, where the exchange goes on.
        events += [
            event for event in read_until(socket, "outputTranscription") if "turnComplete" not in event
        ]
        model.speak(", thanks.", AUDIO)
        model.complete()
        events += read_until(socket, "turnComplete")
        socket.send(typed("Count."))
        assert model.next() == Turns([User("Count.")])
        model.speak("One", AUDIO)
        # A barge-in drops the audio that has not been sent yet.
        events += read_until(socket, "inlineData")
        model.interrupt()
        events += read_until(socket, "turnComplete")
    assert model.closed.wait(30)
    setup = {key: model.reader.setup[key] for key in ("generationConfig", "proactivity", "tools")}
    return setup | comparable(events)


def written_conversation(url, stand_in):
    with dial(url, new_session(url) | {"modalities": "TEXT"}) as socket:
        model = stand_in.accept()
        socket.send(typed("Hello."))
        model.next()
        model.write("Hm.", thought=True)
        model.write("Hel")
        events = read_until(socket, "Hel")
        model.write("lo.")
        model.complete()
        return comparable(events + read_until(socket, "turnComplete"))


@pytest.mark.parametrize("conversation", [spoken_conversation, written_conversation])
def test_the_events_are_adks(adk_server, real_adk, stand_in, conversation):
    ours, adks = (conversation(url, stand_in) for url in (adk_server.http, real_adk))
    assert ours == adks


ENDINGS = {
    "no session": ({"session_id": "none"}, [], {}),
    "no app": ({"app_name": ""}, [], {}),
    "bad modality": ({"modalities": "SMELL"}, [], {}),
    "bad flag": ({"proactive_audio": "perhaps"}, [], {}),
    "other origin": ({}, [], {"origin": "https://elsewhere.example"}),
    "other path": ({}, [], {"path": "/run_sse"}),
    "not JSON": ({}, ["hello"], {}),
    "bad blob": ({}, ['{"blob": {"sound": 1}}'], {}),
    "close": ({}, ['{"close": true}'], {}),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_the_endings_are_adks(adk_server, real_adk, stand_in, case):
    query, messages, options = ENDINGS[case]
    ours, adks = (
        ending(url, new_session(url, "brief") | query, *messages, **options)
        for url in (adk_server.http, real_adk)
    )
    assert ours == adks


@pytest.mark.parametrize(
    ("query", "message", "code", "reason"),
    [
        ({"save_live_blob": "true"}, "{}", 1008, "never stored"),
        ({}, '{"state_delta": {"app:x": 1}}', 1008, "app: state"),
        ({}, '{"blob": {"mime_type": "text/plain", "data": "AA=="}}', 1007, "media_type"),
        ({}, json.dumps({"blob": BLOB | {"data": "AAAA" * 350_000}}), 1007, "the limit is"),
        ({"app_name": "nobody"}, "{}", 1008, "Agent not found"),
    ],
    ids=["saving", "app state", "media type", "size", "app"],
)
def test_what_cannot_be_done_closes_with_the_cause(adk_server, stand_in, query, message, code, reason):
    session = new_session(adk_server.http, "brief")
    closed = ending(adk_server.http, session | query, message)
    assert (closed[0], reason in closed[1]) == (code, True)


def test_a_message_that_is_too_large_is_refused_by_its_header(adk_server):
    with dial(adk_server.http, new_session(adk_server.http, "brief")) as socket:
        socket.socket.sendall(b"\x81\xff" + (2**21).to_bytes(8) + b"mask")
        assert closing(socket)[0] == 1009


def test_an_agent_that_cannot_go_live_is_refused_by_name(adk_server):
    code, reason = ending(adk_server.http, new_session(adk_server.http, "text_only"))
    assert (code, "text_only" in reason) == (1008, True)


def test_a_host_that_is_not_allowed_is_refused(adk_server):
    with create_connection(("127.0.0.1", int(adk_server.http.rpartition(":")[2]))) as local:
        assert ending("http://elsewhere.example", new_session(adk_server.http), sock=local) == 403


def test_state_pieces_and_pictures_reach_the_model_and_the_rest_api_has_the_events(adk_server, stand_in):
    url, session = adk_server.http, new_session(adk_server.http)
    picture = {"inlineData": {"mimeType": "image/png", "data": "AAEC"}}
    with dial(url, session) as socket:
        model = stand_in.accept()
        socket.send(json.dumps({"state_delta": {"city": "Bern"}}))
        assert read_until(socket, "Bern")[0]["actions"]["stateDelta"] == {"city": "Bern"}
        socket.send(json.dumps({"content": {"parts": [picture]}, "partial": True}))
        socket.send(typed("What is this?"))
        assert model.next() == Turns([File("image/png", b"\0\1\2"), User("What is this?")])
        model.speak("A dot.")
        model.complete()
        read_until(socket, "turnComplete")
    wait_until_over(Api(adk_server.address), own_id(session))
    stored = httpx.get(f"{url}/apps/older/users/ann/sessions/{session['session_id']}", trust_env=False).json()
    assert stored["state"] == {"city": "Bern"}
    assert [event["content"]["parts"] for event in stored["events"] if "content" in event] == [
        [{"text": "What is this?"}],
        [{"text": "A dot."}],
    ]


def test_cancel_is_an_interruption_and_leaving_stops_the_tool(adk_server, stand_in, path):
    api, session = Api(adk_server.address), new_session(adk_server.http)
    with dial(adk_server.http, session) as socket:
        model = stand_in.accept()
        socket.send(typed("Count."))
        model.next()
        model.speak("One")
        read_until(socket, "outputTranscription")
        api.Cancel(session_id=own_id(session))
        assert any(event.get("interrupted") for event in read_until(socket, "turnComplete"))
        model = stand_in.accept()
        assert model.next().entries == [User("Count."), Say("One")]
        model.call("wait", path=path)
        read_until(socket, "functionCall")
        wait_for_writes(path)
    eventually(Path(f"{path}.ended").exists)
    assert model.closed.wait(30)
    wait_until_over(api, own_id(session))
    assert [run.status for run in api.ListRuns(session_id=own_id(session)).runs] == [CANCELLED, CANCELLED]


def test_the_last_callback_can_write_when_the_caller_leaves(adk_server, stand_in):
    url, user = adk_server.http, new_id()
    with dial(url, session := new_session(url, "guarded", user)) as socket:
        model = stand_in.accept()
        socket.send(typed("I like herons."))
        model.next()
        model.complete()
        read_until(socket, "turnComplete")
    wait_until_over(Api(adk_server.address), own_id(session))
    with dial(url, session := new_session(url, "guarded", user)):
        model = stand_in.accept()
        model.call("recall", query="herons")
        assert model.next().value == {"result": ["I like herons."]}
    wait_until_over(Api(adk_server.address), own_id(session))


def gives_only_the_results_left_to_it(url, stand_in, headers):
    """It is part of the next test, to share that one's server."""

    def result(id, name):
        response = {"id": id, "name": name, "response": {"paid": True}}
        return json.dumps({"content": {"parts": [{"functionResponse": response}]}})

    with dial(url, new_session(url, "voice", headers=headers), additional_headers=headers) as socket:
        model = stand_in.accept()
        socket.send(typed("Ask me."))
        model.next()
        call_id = model.call("ask_caller")
        read_until(socket, "functionCall")
        socket.send(result(call_id, "ask_caller"))
        assert model.next() == Result(call_id, {"paid": True})
        model.speak("Thanks.")
        model.complete()
        read_until(socket, "turnComplete")
        socket.send(result(call_id, "pay"))
        code, reason = closing(socket)
        assert (code, "tied to a user" in reason) == (1011, True)
        assert model.closed.wait(30) and len(model.received) == 2


def test_callers_reach_only_their_own_and_hear_of_a_shutdown(stand_in, tmp_path):
    callers = {"ann": {"tenant": "a", "user_id": "ann"}, "other": {"tenant": "b"}}
    callers["viewer"] = {"tenant": "a", "read_only": True}
    auth_file = write_callers(tmp_path / "callers.toml", **callers)

    def as_(name):
        return {"authorization": f"Bearer {token_of(name)}"}

    with serve(stand_in, "--auth-file", auth_file, names=["voice"]) as server:
        url = server.http
        session = new_session(url, "voice", headers=as_("ann")) | {"modalities": "TEXT"}
        assert ending(url, session) == 401
        assert ending(url, session, additional_headers=as_("viewer")) == 403
        assert ending(url, session | {"user_id": "bob"}, additional_headers=as_("ann")) == 403
        assert ending(url, session, additional_headers=as_("other")) == (1002, "Session not found")
        gives_only_the_results_left_to_it(url, stand_in, as_("ann"))
        with dial(url, session, subprotocols=["bearer", token_of("ann")]) as socket:
            model = stand_in.accept()
            assert ending(url, session, additional_headers=as_("ann"))[0] == 1013
            socket.send(typed("One?"))
            model.next()
            model.write("One.")
            model.complete()
            read_until(socket, "turnComplete")
            server.stop()
            assert closing(socket)[0] == 1012
            assert model.closed.wait(30)
        server.start()
        with dial(server.http, session, additional_headers=as_("ann")) as socket:
            assert stand_in.accept().next().entries == [User("One?"), Say("One.")]
            write_callers(auth_file, other=callers["other"])
            assert closing(socket)[0] == 1008
