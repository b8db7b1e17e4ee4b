"""The same requests go to `adk api_server` and to RunControl, and the answers must be the same.

All that is left out of the comparison is in `comparable`, and in the table of differences in docs/adk.md.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from base64 import b64encode
from contextlib import suppress
from difflib import unified_diff
from operator import itemgetter

import httpx
import pytest

from tests.adk_rest.support import APPS, UUID, Conversation, calls, frames, parts, responding
from tests.harness import eventually, free_port, new_id
from tests.providers import PNG

SEEDS = range(int(os.environ.get("ADK_REST_SEEDS", "6")))
TIMES = ("timestamp", "lastUpdateTime", "createTime")


@pytest.fixture(scope="module")
def adk(stand_in, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("adk"), free_port()
    command = [
        *(sys.executable, "-m", "google.adk.cli", "api_server", "--no-reload", "--port", str(port)),
        *("--session_service_uri", f"sqlite:///{folder}/sessions.db", "--artifact_service_uri", "memory://"),
        shutil.copytree(APPS, folder / "apps"),
    ]
    with (folder / "log").open("w") as log:
        env = os.environ | stand_in.env() | {"HOME": str(folder)}
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    # It closes a connection after a 500, without saying so.
    limits = httpx.Limits(max_keepalive_connections=0)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False, limits=limits
        ) as client:
            eventually(is_up, 180)
            yield client
    finally:
        process.kill()
        process.wait()


def conversation_of(events):
    """ADK keeps rewound events, and marks the rewind with another."""
    kept, index = [], len(events)
    while (index := index - 1) >= 0:
        if before := events[index]["actions"].get("rewindBeforeInvocationId"):
            index = next(at for at, event in enumerate(events) if event["invocationId"] == before)
        else:
            kept.append(events[index])
    return kept[::-1]


def comparable(value):
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "appName" in value and "events" in value:
        state = {key: item for key, item in value["state"].items() if item is not None}
        events = sorted(conversation_of(value["events"]), key=lambda event: event["timestamp"])
        value = value | {"events": events, "state": state}
    if value.get("partial"):
        # ADK's partial events share these two with the final one, whose changes show there at times.
        value = value | {"nodeInfo": value["nodeInfo"]["path"]}
        value = value | {"actions": value["actions"] | {"stateDelta": {}}}
    if waiting := value.get("longRunningToolIds"):
        # They are sorted, and random.
        made = [call["id"] for call in parts([value], "functionCall")]
        value = value | {"longRunningToolIds": sorted(waiting, key=made.index)}
    if "in_" in value:
        # ADK's store gives a credential's scheme back with Python's name for this field.
        value = {key.removesuffix("_"): item for key, item in value.items()}
    if "error_details" in value:
        return {"error": type(value["error"]).__name__, "error_details": sorted(value["error_details"])}
    if "loc" in value and "msg" in value:
        return {key: value[key] for key in ("type", "loc", "msg")}
    return {
        key: type(item).__name__ if key in (*TIMES, "canonicalUri") else comparable(item)
        for key, item in value.items()
    }


class Both:
    """Each server makes up its own ids. They are compared by the order in which they first appear."""

    def __init__(self, adk, ours):
        self.clients = adk, ours
        self._names = {}, {}

    def _named(self, side, value):
        names = self._names[side]
        text = json.dumps(value, sort_keys=True)
        return json.loads(UUID.sub(lambda id: names.setdefault(id[0], f"<{len(names)}>"), text))

    def ask(self, method, path, body=None, *, only_status=False, by_id=False):
        """Takes and gives values with those names in the place of ids."""
        answers = []
        for side, client in enumerate(self.clients):
            text = json.dumps([path, body])
            for id, name in self._names[side].items():
                text = text.replace(name, id)
            own_path, own_body = json.loads(text)
            response = client.request(method, own_path, json=own_body)
            kind = response.headers["content-type"]
            if only_status or response.status_code == 500:
                answers.append((response.status_code, None, None))
                continue
            value = frames(response) if "event-stream" in kind else response.json()
            value = sorted(value, key=itemgetter("id")) if by_id else value
            answers.append((response.status_code, kind, self._named(side, comparable(value))))
        theirs, ours = (json.dumps(answer, indent=1, sort_keys=True).split("\n") for answer in answers)
        difference = "\n".join(unified_diff(theirs, ours, "ADK", "RunControl", lineterm=""))
        assert not difference, f"{method} {path} {body}\n{difference}"
        return answers[0][2]


@pytest.fixture
def both(adk, http):
    return Both(adk, http)


class User:
    """Makes random requests. After a rewind ADK has shared keys, initial state and artifacts wrong."""

    def __init__(self, both, seed, app="shop", rewinds=False):
        self.both, self.chance, self.rewinds = both, random.Random(seed), rewinds
        self.id = new_id()
        self.sessions = [Conversation(None, app, self.id, id) for id in ("one", "two é")]
        self.session = self.sessions[0]
        self.keys = ["a", "b_c"] if rewinds else ["a", "b_c", "user:d"]
        for session in self.sessions:
            state = {} if rewinds else self.state() | {"temp:e": 1}
            both.ask("POST", session.path.rpartition("/")[0], {"session_id": session.id, "state": state})

    def state(self):
        values = [1, 2.5, "é", [None, {"in_list": 1}], False]
        return {key: self.chance.choice(values) for key in self.chance.sample(self.keys, 2)}

    def name(self):
        return self.chance.choice(["a.txt", "in/folder.txt", "user:shared"])

    def send(self, *message, **fields):
        route, streaming = self.chance.choice([("/run", True), ("/run_sse", False), ("/run_sse", True)])
        if self.chance.random() < 0.3:
            fields["stateDelta"] = self.state()
        if self.chance.random() < 0.3:
            fields["custom_metadata"] = {"user_id": "x", "trace_no": self.chance.randrange(9)}
        events = self.both.ask("POST", route, self.session.body(*message, streaming=streaming, **fields))
        return [event for event in events or () if not event.get("partial")]

    def asked(self, name, *message):
        return [call for call in parts(self.send(*message), "functionCall") if call["name"] == name]

    def talk(self):
        image = {"inline_data": {"mime_type": "image/png", "data": b64encode(PNG).decode()}}
        linked = {"fileData": {"fileUri": "gs://bucket/a.pdf", "mimeType": "application/pdf"}}
        self.send(*self.chance.choice([["Hello"], [image, "What\nis", linked, "this? 🙂"]]))

    def name_the_invocation(self):
        self.send("Hello", invocationId=f"mine-{self.chance.random()}")

    def use_tools(self):
        noting = "note", {"key": self.chance.choice([*self.keys, "temp:f"]), "value": "v"}
        self.send(calls(self.chance.choice([noting, ("where", {})])))

    def confirm(self):
        amounts = range(self.chance.randint(1, 2))
        requests = self.asked("adk_request_confirmation", calls(*(("pay", {"amount": n}) for n in amounts)))
        assert len(requests) == len(amounts)
        if self.chance.random() < 0.5:
            self.patch()
        if self.chance.random() < 0.4:
            self.send("What is this for?")
        forms = [
            {"confirmed": True},
            {"confirmed": False},
            {"response": '{"confirmed": true, "payload": [1]}'},
        ]
        answers = [responding(request, self.chance.choice(forms)) for request in requests]
        for message in self.chance.choice([[answers], [[answer] for answer in answers]]):
            self.send(*message)

    def order(self):
        (call,) = self.asked("order", calls(("order", {"item": "tea"})))
        for status in "packed", "sent":
            if self.chance.random() < 0.4:
                self.send("Any news?")
            self.send(responding(call, {"status": status}))

    def patch(self):
        self.both.ask("PATCH", self.session.path, {"stateDelta": self.state()})

    def look(self):
        self.both.ask("GET", self.session.path)
        # Here an upload counts as a change of its session, which orders the list.
        self.both.ask("GET", self.session.path.rpartition("/")[0], by_id=not self.rewinds)

    def switch(self):
        self.session = self.chance.choice(self.sessions)

    def rewind(self):
        events = self.both.ask("GET", self.session.path)["events"]
        target = self.chance.choice([event["invocationId"] for event in events] or ["none"])
        for _ in range(self.chance.randint(1, 2)):
            self.both.ask("POST", f"{self.session.path}/rewind", {"rewindBeforeInvocationId": target})

    def upload(self):
        data = b64encode(self.chance.randbytes(self.chance.randrange(1, 40))).decode()
        inline = {"inlineData": {"mimeType": "image/png", "data": data}}
        linked = {"file_data": {"file_uri": "gs://bucket/a", "mimeType": "video/mp4"}}
        part = self.chance.choice([{"text": 'é"\n'}, inline, linked])
        more = self.chance.choice([{}, {"customMetadata": {"made_by": "me"}}])
        self.both.ask(
            "POST", f"{self.session.path}/artifacts", {"filename": self.name(), "artifact": part, **more}
        )

    def use_artifacts(self):
        saving = "save", {"name": self.name(), "text": "by the agent"}
        self.send(calls(self.chance.choice([saving, ("load", {"name": self.name()})])))

    def download(self):
        path, number = f"{self.session.path}/artifacts/{self.name()}", self.chance.choice([0, 1, "latest"])
        self.both.ask("GET", f"{self.session.path}/artifacts")
        for tail in "", f"?version={number}", "/versions", "/versions/metadata":
            self.both.ask("GET", path + tail)
        for tail in "", "/metadata":
            self.both.ask("GET", f"{path}/versions/{number}{tail}")

    def delete_artifact(self):
        self.both.ask("DELETE", f"{self.session.path}/artifacts/{self.name()}")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_requests_get_the_same_answers(both, seed):
    user = User(both, seed, "store" if seed % 3 == 2 else "shop", rewinds=seed % 2)
    acts = [user.talk, user.name_the_invocation, user.use_tools, user.confirm, user.order, user.patch]
    acts += [user.look, user.switch]
    if user.rewinds:
        acts += [user.rewind] * 3
    else:
        acts += [user.upload, user.download] * 2 + [user.use_artifacts, user.delete_artifact]
    for act in user.chance.sample(acts, len(acts)) + user.chance.choices(acts, k=4):
        act()
    for session in user.sessions:
        user.session = session
        user.look()
        both.ask("DELETE", user.session.path)
    user.look()


@pytest.mark.parametrize("streaming", [True, False])
def test_teams_and_workflows_give_the_same_events(both, streaming):
    def send(session, *message):
        return both.ask("POST", "/run_sse", session.body(*message, streaming=streaming))

    team, desk, flow = (User(both, 0, app).session for app in ("team", "desk", "flow"))
    assert {event["author"] for event in send(team, "Write")} == {"writer", "critic"}
    for name in "quiet", "loud":
        assert send(desk, calls(("transfer_to_agent", {"agent_name": name})))[-1]["author"] == name
    for answer in {"result": "Oslo"}, {"city": "Rome"}:
        (question,) = parts(send(flow, "Plan"), "functionCall")
        assert send(flow, responding(question, answer))[-1]["author"] == "guide"
    for session in team, desk, flow:
        both.ask("GET", session.path)


def test_an_older_confirmation_is_answered_while_a_newer_one_waits(both):
    user = User(both, 5)
    requests = [user.asked("adk_request_confirmation", calls(("pay", {"amount": n})))[0] for n in (1, 2)]
    for amount, request in enumerate(requests, 1):
        events = user.send(responding(request, {"confirmed": True}))
        assert parts(events, "functionResponse")[0]["response"] == {"paid": amount}
    user.send("Thanks")
    user.look()


def test_a_credential_is_asked_for_and_used_alike(both):
    user = User(both, 1)
    (request,) = user.asked("adk_request_credential", calls(("sign_in", {})))
    user.look()
    answer = request["args"]["authConfig"] | {
        "exchanged_auth_credential": {"auth_type": "apiKey", "api_key": "the-users-key"}
    }
    answer.pop("exchangedAuthCredential", None)
    events = user.send(responding(request, answer))
    assert parts(events, "functionResponse")[0]["response"] == {"key_length": 13}


def test_memory_finds_the_same(both):
    user = User(both, 2)
    user.send("My parrot is Polly")
    for id in "one", "missing":
        both.ask("PATCH", f"/apps/shop/users/{user.id}/memory", {"sessionId": id})
    user.look()
    user.session = user.sessions[1]
    events = user.send(calls(("recall", {"query": "parrot"})))
    assert parts(events, "functionResponse")[0]["response"] == {"found": ["My parrot is Polly"]}


def test_failures_end_alike(both):
    for route in "/run", "/run_sse":
        for message in calls(("crash", {})), "trail off":
            session = User(both, 3).session
            both.ask("POST", route, session.body(message))
            both.ask("GET", session.path)


def test_apps_are_described_alike(both):
    for path in "/health", "/version", "/list-apps", "/list-apps?detailed=true", "/list-apps?detailed=x":
        both.ask("GET", path)
    for app in both.ask("GET", "/list-apps"):
        both.ask("GET", f"/apps/{app}/app-info")
    both.ask("GET", "/apps/missing/app-info", only_status=True)


def test_sessions_are_made_alike(both):
    sessions = f"/apps/shop/users/{new_id()}/sessions"
    for body in None, {}, {"state": {"n": 10**20, "temp:t": 1}}, {"sessionId": " a "}, {"sessionId": "a"}:
        made = both.ask("POST", sessions, body)
        both.ask("GET", f"{sessions}/{made.get('id')}")
    for body in None, {"k": 1}:
        both.ask("POST", f"{sessions}/b%25", body)
    both.ask("POST", sessions, {"sessionId": "adk-eval-session-1"})
    both.ask("GET", sessions)


def test_a_file_can_be_uploaded_before_its_session_is_made(both):
    session = Conversation(None, "shop", new_id(), "s")
    sessions, artifacts = session.path.rpartition("/")[0], f"{session.path}/artifacts"
    for name in "a", "b", "user:c":
        both.ask("POST", artifacts, {"filename": name, "artifact": {"text": name}})
    both.ask("DELETE", f"{artifacts}/b")
    for _ in "before", "after":
        for path in sessions, session.path, artifacts:
            both.ask("GET", path)
        both.ask("POST", "/run", session.body(calls(("load", {"name": "a"}))))
        both.ask("POST", session.path, {"k": 1})
        both.ask("DELETE", f"{artifacts}/user:c")


def test_a_session_begins_with_the_same_events(both):
    def event(author, invocation, part):
        role = "model" if "functionCall" in part or (author != "user" and "text" in part) else "user"
        return {"author": author, "invocation_id": invocation, "content": {"role": role, "parts": [part]}}

    call = {"id": "c1", "name": "where", "args": {"a_b": 1}}
    events = [
        event("user", "first", {"text": "Where am I?"}) | {"customMetadata": {"kept_as": "is"}},
        event("clerk", "first", {"functionCall": call}),
        event("clerk", "first", responding(call, {"place": "here"})),
        event("clerk", "first", {"text": "Here."}),
        event("user", "second", {"text": "Thanks"}),
    ]
    session = Conversation(None, "shop", new_id(), "s")
    sessions = session.path.rpartition("/")[0]
    for bad in [
        {"actions": {"stateDelta": {"a": 1}}},
        {"longRunningToolIds": ["c1"]},
        event("clerk", "first", {"functionCall": {"name": "adk_request_confirmation"}}),
        {"content": {"parts": 1}},
    ]:
        assert "detail" in both.ask("POST", sessions, {"sessionId": "s", "events": [events[0], bad]})
    assert len(both.ask("POST", sessions, {"sessionId": "s", "events": events})["events"]) == 5
    both.ask("POST", "/run", session.body("More"))
    both.ask("POST", f"{session.path}/rewind", {"rewindBeforeInvocationId": "second"})
    both.ask("POST", "/run", session.body("Again"))


def test_bad_requests_are_refused_alike(both):
    session = User(both, 4).session
    path, missing = session.path, session.path + "x"
    sessions, image = path.rpartition("/")[0], {"inlineData": {"data": "*", "mimeType": "image/png"}}
    for request in [
        ("GET", missing),
        ("DELETE", missing),
        ("PATCH", missing, {"stateDelta": {}}),
        ("PATCH", path, {}),
        ("PATCH", path, {"stateDelta": []}),
        ("PATCH", path),
        ("PUT", path),
        ("POST", missing, [1]),
        ("POST", sessions, {"state": 1, "sessionId": 2}),
        ("POST", sessions, {"options": {"ttl": "1s"}}),
        ("POST", f"{missing}/rewind", {"rewindBeforeInvocationId": "e"}),
        ("POST", f"{path}/rewind", {"rewindBeforeInvocationId": "e"}),
        ("POST", f"{path}/rewind", {}),
        ("POST", f"{path}/artifacts", {"filename": "a"}),
        ("POST", f"{path}/artifacts", {"filename": "a", "artifact": {}}),
        ("GET", f"{path}/artifacts/a/versions/first"),
        ("GET", f"{path}/artifacts/a/versions/first/metadata"),
        ("GET", f"{missing}/artifacts"),
        ("GET", f"{path}/nothing"),
        ("GET", "/apps/missing/users/u/sessions"),
        ("GET", "/apps/missing/users/u/sessions/s"),
        ("GET", "/run"),
    ]:
        both.ask(*request)
    for route in "/run", "/run_sse":
        both.ask("POST", route, session.body("Hi", appName="missing"), only_status=True)
        both.ask("POST", route, session.body(image), only_status=True)
        for body in [
            {},
            [],
            session.body("Hi", sessionId="missing"),
            session.body("Hi", appName=None),
            session.body("Hi", userId=7, streaming="perhaps"),
            session.body({"txet": "Hi"}),
        ]:
            both.ask("POST", route, body)
