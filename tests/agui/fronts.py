"""Front ends: one that is the real `@ag-ui/client`, and one that posts whatever it is given."""

import copy
import json

from tests.harness import new_id


def user(content, id=None):
    return {"id": id or new_id(), "role": "user", "content": content}


def resolve(interrupt, payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancel(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


class Events(list):
    def of(self, kind):
        return [event for event in self if event["type"] == kind]

    @property
    def types(self):
        return [event["type"] for event in self]

    @property
    def text(self):
        return "".join(event["delta"] for event in self.of("TEXT_MESSAGE_CONTENT"))

    @property
    def outcome(self):
        assert self[-1]["type"] == "RUN_FINISHED", self[-1]
        return self[-1]["outcome"]

    @property
    def error(self):
        assert self[-1]["type"] == "RUN_ERROR", self[-1]
        return self[-1]["code"]

    def custom(self, name):
        return [event["value"] for event in self.of("CUSTOM") if event["name"] == name]

    @property
    def warnings(self):
        return [warning["code"] for warning in self.custom("runcontrol.warning")]


class Page:
    """One HttpAgent in the Node process. A run fails the test if the client objects to anything in it."""

    def __init__(self, node, url, thread):
        self.node, self.url, self.thread, self.id = node, url, thread, new_id()
        self.messages, self.state, self.interrupts = [], {}, []

    def reloaded(self):
        page = Page(self.node, self.url, self.thread)
        page.events = page.run()
        return page

    def duplicate(self):
        page = Page(self.node, self.url, self.thread)
        page.messages, page.state = copy.deepcopy((self.messages, self.state))
        return page

    def say(self, content, **parameters):
        self.messages.append(user(content))
        return self.run(**parameters)

    def run(self, *, at=None, then=None, **parameters):
        """Calls `then` at the first event of the type `at`."""
        self._command(
            url=self.url,
            threadId=self.thread,
            messages=self.messages,
            state=self.state,
            parameters=parameters,
        )
        events = Events()
        while "event" in (line := json.loads(self.node.stdout.readline())):
            events.append(line["event"])
            if line["event"]["type"] == at:
                at = None
                then()
        assert line["complaints"] == []
        self.messages, self.state, self.interrupts = line["messages"], line["state"], line["interrupts"]
        return events

    def abort(self):
        self._command(abort=True)

    def _command(self, **fields):
        print(json.dumps({"page": self.id, **fields}), file=self.node.stdin, flush=True)

    @property
    def texts(self):
        return [message.get("content") for message in self.messages]


def body(thread, *messages, **fields):
    return {"threadId": thread, "runId": new_id(), "messages": list(messages), **fields}


def events_of(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), (
        response.text
    )
    return Events(json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: "))
