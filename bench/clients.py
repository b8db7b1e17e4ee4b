"""One thin asyncio client for each server. Each runs in its server's environment, so imports are local.

`turn` yields the text of each token, and leaves the run's id in `session["run"]`.
"""

import json
import time
from uuid import uuid4


class RunControl:
    def __init__(self, address):
        import grpc

        from runcontrol.v1 import run_control_pb2, run_control_pb2_grpc

        self.api = run_control_pb2
        self.channel = grpc.aio.insecure_channel(address)
        self.stub = run_control_pb2_grpc.RunControlStub(self.channel)

    async def session(self):
        return {"id": uuid4().hex}

    async def turn(self, session, text):
        session["run"] = uuid4().hex
        request = self.api.StartRunRequest(
            session_id=session["id"],
            run_id=session["run"],
            agent=session.get("agent"),
            input={"text": text},
            streaming="STREAMING_TOKENS",
        )
        async for response in self.stub.StartRun(request):
            for event in response.events:
                if token := event.text_delta.text:
                    yield token

    async def execute(self, session, text):
        start = {"session_id": session["id"], "input": {"text": text}}
        return (await self.stub.ExecuteRun(self.api.ExecuteRunRequest(start=start))).messages[-1].text

    async def repeat(self, session, times):
        """A new session that has had the one turn of this session so many times."""
        turn = (await self.stub.ListMessages(self.api.ListMessagesRequest(session_id=session["id"]))).messages
        request = self.api.CreateSessionRequest(session_id=uuid4().hex, messages=[*turn] * times)
        for index, message in enumerate(request.messages):
            message.message_id = f"message-{index}"
        await self.stub.CreateSession(request)
        return {"id": request.session_id}

    async def cancel_and_rewind(self, session):
        request = self.api.CancelRequest(session_id=session["id"], rewind=True, request_id=uuid4().hex)
        assert (await self.stub.Cancel(request)).run.rewound

    async def rewind(self, session):
        request = self.api.RewindRequest(
            session_id=session["id"], before_run_id=session["run"], request_id=uuid4().hex
        )
        assert (await self.stub.Rewind(request)).rewound.rewound_run_ids

    async def close(self):
        await self.channel.close()


class Http:
    def __init__(self, address):
        import aiohttp

        # uvicorn closes a connection that is idle for 5 s, which fails a request sent at that moment.
        connector = aiohttp.TCPConnector(keepalive_timeout=2)
        self.http = aiohttp.ClientSession(
            f"http://{address}", connector=connector, raise_for_status=True, read_bufsize=1 << 22
        )

    async def post(self, path, body):
        async with self.http.post(path, json=body) as response:
            return await response.read()

    async def events(self, path, body):
        async with self.http.post(path, json=body) as response:
            async for line in response.content:
                if line.startswith(b"data:"):
                    yield json.loads(line[5:])

    async def close(self):
        await self.http.close()


class Adk(Http):
    """Its address ends with the name of the app."""

    def __init__(self, address):
        address, _, self.app = address.partition("/")
        super().__init__(address)

    @property
    def sessions(self):
        return f"/apps/{self.app}/users/user/sessions"

    async def session(self):
        return json.loads(await self.post(self.sessions, {}))

    async def turn(self, session, text):
        message = {"role": "user", "parts": [{"text": text}]}
        body = {"appName": self.app, "userId": "user", "sessionId": session["id"], "newMessage": message}
        async for event in self.events("/run_sse", {**body, "streaming": True}):
            if event.get("partial") and (token := event["content"]["parts"][0].get("text")):
                session["run"] = event["invocationId"]
                yield token

    async def repeat(self, session, times):
        async with self.http.get(f"{self.sessions}/{session['id']}") as response:
            turn = (await response.json())["events"]
        events = [
            {**event, "id": uuid4().hex, "invocationId": f"e-{index}", "timestamp": time.time()}
            for index in range(times)
            for event in json.loads(json.dumps(turn).replace('"adk-', f'"adk-{index}-'))
        ]
        return json.loads(await self.post(self.sessions, {"events": events}))

    async def rewind(self, session):
        await self.post(
            f"{self.sessions}/{session['id']}/rewind", {"rewindBeforeInvocationId": session["run"]}
        )

    cancel_and_rewind = rewind


class Aegra(Http):
    async def session(self):
        return json.loads(await self.post("/threads", {}))

    async def turn(self, session, text):
        input = {"messages": [{"role": "user", "content": text}]}
        body = {"assistant_id": "graph", "input": input, "stream_mode": ["messages-tuple"]}
        async for event in self.events(f"/threads/{session['thread_id']}/runs/stream", body):
            if isinstance(event, list) and not event[0].get("tool_call_id") and event[0]["content"]:
                yield event[0]["content"]


class A2a:
    def __init__(self, address):
        import grpc
        from a2a.types import a2a_pb2, a2a_pb2_grpc

        self.api = a2a_pb2
        self.channel = grpc.aio.insecure_channel(address)
        self.stub = a2a_pb2_grpc.A2AServiceStub(self.channel)

    session = RunControl.session
    close = RunControl.close

    async def turn(self, session, text):
        message = {
            "message_id": uuid4().hex,
            "context_id": session["id"],
            "role": "ROLE_USER",
            "parts": [{"text": text}],
        }
        request = self.api.SendMessageRequest(message=message)
        async for response in self.stub.SendStreamingMessage(request, metadata=[("a2a-version", "1.0")]):
            for part in response.artifact_update.artifact.parts:
                yield part.text
