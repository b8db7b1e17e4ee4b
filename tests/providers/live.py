"""A stand-in for the Gemini Live API's WebSocket, written from the source of google-genai's client.

The client always uses wss, so `env()` names a base URL and a test CA. The same port answers ordinary requests
as `StandIn` does. A test plays the model, one message at a time:

    with LiveStandIn() as stand_in, Server("my_agent", env=stand_in.env()) as server:
        ...  # Begin a call, and send "Hi".
        model = stand_in.accept()
        assert model.next() == Turns([User("Hi")])
        model.speak("Hello.")
        model.complete()

What breaks a rule closes the connection as the API does, and is added to `refusals`. With `echo=True` every
audio frame is sent straight back, followed by the time on the monotonic clock. `python -m
tests.providers.live` runs that as a process of its own.
"""

import asyncio
import base64
import json
import queue
import re
import socket
import struct
import sys
import tempfile
import threading
import time
from pathlib import Path

import uvicorn
from uvicorn.protocols.utils import ClientDisconnected

from tests.auth.support import Authority
from tests.providers.formats.base import new_id
from tests.providers.live_reading import INVALID, POLICY, Instruction, Media, Reader, Signal, Turns
from tests.providers.model import Refusal
from tests.providers.server import API_KEY, StandIn, env

__all__ = ["Instruction", "LiveStandIn", "Media", "Signal", "Turns"]

SPEECH = "audio/pcm;rate=24000"

_PATH = re.compile(r"/+ws/google\.ai\.generativelanguage\.v1\w*\.GenerativeService\.BidiGenerateContent")
_PATIENCE = 30


def _audio(data):
    part = {"inlineData": {"mimeType": SPEECH, "data": base64.b64encode(data).decode()}}
    return {"serverContent": {"modelTurn": {"parts": [part], "role": "model"}}}


def _frame(message):
    """The API sends its JSON in binary frames."""
    return {"type": "websocket.send", "bytes": json.dumps(message).encode()}


class LiveModel:
    """The model's end of one connection. `reader` has its setup, and `received` all that came after."""

    def __init__(self, reader, send, handles):
        self.reader = reader
        self.received = []
        self.closed = threading.Event()
        self._unread = queue.SimpleQueue()
        self._send, self._handles = send, handles
        self._loop = asyncio.get_running_loop()

    def take(self, item):
        self.received.append(item)
        self._unread.put(item)

    def next(self):
        item = self._unread.get(timeout=_PATIENCE)
        assert item is not None, "the connection closed first"
        return item

    def end(self):
        self._unread.put(None)
        self.closed.set()

    def send(self, **message):
        self._run(self._send(_frame(message)))

    def hear(self, text):
        """What the model has made of the user's audio."""
        assert "inputAudioTranscription" in self.reader.setup
        self.send(serverContent={"inputTranscription": {"text": text}})

    def speak(self, text, audio=b"\1\0" * 480):
        assert self.reader.modalities == ["AUDIO"]
        self.play(audio)
        if "outputAudioTranscription" in self.reader.setup:
            self.send(serverContent={"outputTranscription": {"text": text}})

    def play(self, audio):
        self.send(**_audio(audio))

    def write(self, text, thought=False):
        part = {"text": text, "thought": True} if thought else {"text": text}
        self.send(serverContent={"modelTurn": {"parts": [part], "role": "model"}})

    def call(self, name, /, **args):
        """Gives the call's id."""
        assert name in self.reader.tools
        self.reader.calls.add(call_id := new_id("function-call"))
        self.send(toolCall={"functionCalls": [{"id": call_id, "name": name, "args": args}]})
        if self.reader.is_gemini_2:
            self.send(serverContent={"turnComplete": True})
        return call_id

    def complete(self, input_tokens=100, output_tokens=20):
        self.send(serverContent={"generationComplete": True})
        self._end_turn(input_tokens, output_tokens)

    def interrupt(self, *cancelled_calls):
        """The user has begun to speak over the answer."""
        self.send(serverContent={"interrupted": True})
        if cancelled_calls:
            self.reader.calls.difference_update(cancelled_calls)
            self.send(toolCallCancellation={"ids": cancelled_calls})
        self._end_turn(100, 5)

    def _end_turn(self, input_tokens, output_tokens):
        usage = {
            "promptTokenCount": input_tokens,
            "responseTokenCount": output_tokens,
            "totalTokenCount": input_tokens + output_tokens,
            "responseTokensDetails": [{"modality": self.reader.modalities[0], "tokenCount": output_tokens}],
        }
        self.send(serverContent={"turnComplete": True}, usageMetadata=usage)

    def offer_handle(self):
        """Gives a handle with which a later connection can resume the session as it is now."""
        assert "sessionResumption" in self.reader.setup
        self._handles[handle := new_id("handle")] = set(self.reader.calls)
        self.send(sessionResumptionUpdate={"newHandle": handle, "resumable": True})
        return handle

    def go_away(self):
        self.send(goAway={"timeLeft": "50s"})

    def close(self, code=1000, reason=""):
        self._run(self._send({"type": "websocket.close", "code": code, "reason": reason}))

    def drop(self):
        """Breaks the connection without a close frame. ASGI has no message for that."""
        self._loop.call_soon_threadsafe(self._send.__self__.transport.abort)

    def _run(self, sending):
        asyncio.run_coroutine_threadsafe(sending, self._loop).result(_PATIENCE)


class LiveStandIn:
    """Serves from a thread of this process. `text` is the `StandIn` that answers ordinary requests."""

    def __init__(self, echo=False):
        self.text = StandIn()
        self.refusals = []
        # The calls that each handle's session knows of. A handle that is removed has expired.
        self.handles = {}
        # The close code and reason that each of the next connections gets in answer to its setup.
        self.failures = []
        self._echo = echo
        self._connected = queue.SimpleQueue()
        self._folder = tempfile.TemporaryDirectory()
        authority = Authority(Path(self._folder.name))
        self._ca = authority.ca
        certificate, key = authority.issue_server()
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            lifespan="off",
            ws="websockets-sansio",
            ws_per_message_deflate=False,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            log_config=None,
            log_level="critical",
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def env(self):
        return env(self.url) | {"SSL_CERT_FILE": str(self._ca)}

    def accept(self):
        """The next connection whose setup was accepted."""
        return self._connected.get(timeout=_PATIENCE)

    def unaccepted(self):
        """Takes the connections that `accept` has not given."""
        return [self._connected.get() for _ in range(self._connected.qsize())]

    def close(self):
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()
        self.text.close()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    async def _serve(self, scope, receive, send):
        if scope["type"] == "http":
            return await self.text.serve(scope, receive, send)
        await receive()
        if not _PATH.fullmatch(scope["path"]):
            return await send({"type": "websocket.close"})
        await send({"type": "websocket.accept"})
        try:
            if "text" in (first := await receive()):
                await self._converse(self._set_up(scope, first["text"]), receive, send)
        except Refusal as refusal:
            if refusal.rule != "told_to":
                self.refusals.append(refusal)
            await send({"type": "websocket.close", "code": refusal.status, "reason": refusal.message[:123]})
        except ClientDisconnected:
            pass

    def _set_up(self, scope, text):
        if dict(scope["headers"]).get(b"x-goog-api-key") != API_KEY.encode():
            raise Refusal("wrong_key", "API key not valid. Please pass a valid API key.", INVALID)
        reader = Reader(text)
        if self.failures:
            code, reason = self.failures.pop(0)
            raise Refusal("told_to", reason, code)
        if reader.handle:
            if reader.handle not in self.handles:
                raise Refusal("unknown_handle", "BidiGenerateContent session not found", POLICY)
            reader.calls = set(self.handles[reader.handle])
        return reader

    async def _converse(self, reader, receive, send):
        model = LiveModel(reader, send, self.handles)
        try:
            await send(_frame({"setupComplete": {}}))
            if not self._echo:
                self._connected.put(model)
            while (message := await receive())["type"] == "websocket.receive":
                for item in reader.read(message.get("text") or message["bytes"]):
                    if not self._echo:
                        model.take(item)
                    elif isinstance(item, Media):
                        await send(_frame(_audio(item.data + struct.pack("d", time.monotonic()))))
        finally:
            model.end()


if __name__ == "__main__":
    with LiveStandIn(echo=True) as echoing:
        print(json.dumps(echoing.env()), flush=True)
        sys.stdin.read()
