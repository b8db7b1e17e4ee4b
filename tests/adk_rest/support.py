"""A client of ADK's REST API, and a model that does what the user's message says."""

import json
import re
from hashlib import sha256
from pathlib import Path

import httpx

from tests.providers import Call, Incomplete, Result, Say, Think

APPS = Path(__file__).parent / "apps"
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def calls(*wanted):
    """A message at which the model makes these calls, each a name and its arguments."""
    return json.dumps(wanted)


def obey(request):
    """Its answer has a digest of the prompt, so two servers that answer alike have prompted alike."""
    if request.text.startswith("[[") and not request.turn:
        made = [Call(name, args) for name, args in json.loads(request.text) if name in request.tools]
        if made:
            return made
    if request.text == "trail off":
        return [Incomplete()]
    entries = [_without_ids(entry) for entry in request.entries]
    digest = sha256(UUID.sub("", repr([request.system, entries])).encode()).hexdigest()[:8]
    return [Think("Hm."), Say("The "), Say('"prompt" '), Say("is\né "), Say(digest)]


def _without_ids(entry):
    if isinstance(entry, Result):
        return json.dumps(entry.value, sort_keys=True)
    return (entry.name, sorted(entry.args.items())) if isinstance(entry, Call) else entry


def frames(response):
    assert response.text.endswith("\n\n") or not response.text
    return [json.loads(frame.removeprefix("data: ")) for frame in response.text.split("\n\n") if frame]


def parts(events, kind):
    return [
        part[kind] for event in events for part in event.get("content", {}).get("parts", ()) if kind in part
    ]


def responding(call, response):
    return {"functionResponse": {"id": call["id"], "name": call["name"], "response": response}}


class Conversation:
    """One session at one server."""

    def __init__(self, http: httpx.Client, app, user, id):
        self.http, self.app, self.user, self.id = http, app, user, id
        self.path = f"/apps/{app}/users/{user}/sessions/{id}"
        # Over gRPC.
        self.name = f"{app}/{user}/{id}"

    def create(self, **state):
        self.http.post(self.path, json=state).raise_for_status()
        return self

    def body(self, *message, **fields):
        content = {"role": "user", "parts": [{"text": p} if isinstance(p, str) else p for p in message]}
        ids = {"appName": self.app, "userId": self.user, "sessionId": self.id}
        return ids | ({"newMessage": content} if message else {}) | fields

    def post(self, route, *message, **fields):
        return self.http.post(route, json=self.body(*message, **fields))

    def run(self, *message, **fields):
        response = self.post("/run", *message, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, *message, **fields):
        return self.http.stream("POST", "/run_sse", json=self.body(*message, streaming=True, **fields))

    def get(self):
        return self.http.get(self.path).raise_for_status().json()

    def rewind(self, invocation_id):
        return self.http.post(f"{self.path}/rewind", json={"rewindBeforeInvocationId": invocation_id})
