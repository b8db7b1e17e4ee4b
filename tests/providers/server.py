"""The stand-in's HTTP server, and the scripts that tell it what to answer."""

import re
import socket
import sys
import threading
import traceback

import msgspec
import uvicorn

from tests.providers.formats import FORMATS
from tests.providers.improvise import improvise
from tests.providers.model import Refusal, Request
from tests.providers.reply import Connection, Reply

API_KEY = "stand-in-key"


def env(url):
    """The variables that point every client at a stand-in, and turn off their other calls to the outside."""
    return {
        "ANTHROPIC_API_KEY": API_KEY,
        "GEMINI_API_KEY": API_KEY,
        "GOOGLE_API_KEY": API_KEY,
        "OPENAI_API_KEY": API_KEY,
        "ANTHROPIC_BASE_URL": url,
        "GOOGLE_GEMINI_BASE_URL": url,
        "OPENAI_BASE_URL": f"{url}/v1",
        # LiteLLM and LangChain read these.
        "ANTHROPIC_API_BASE": url,
        "GEMINI_API_BASE": f"{url}/v1beta",
        "OPENAI_API_BASE": f"{url}/v1",
        "GOOGLE_GENAI_USE_VERTEXAI": "false",
        "NO_GCE_CHECK": "true",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "LANGSMITH_TRACING_V2": "false",
        "LANGCHAIN_TRACING_V2": "false",
        "LOGFIRE_SEND_TO_LOGFIRE": "false",
        "PYDANTIC_AI_NO_BANNER": "1",
        "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    }


class Script:
    """The replies to some requests, and the record of those requests. `StandIn.script` makes one."""

    def __init__(self, replies, when, refusals_expected, open_scripts):
        self.requests = []
        self._replies = replies if callable(replies) else list(replies)
        self._when, self._refusals_expected, self._open_scripts = when, refusals_expected, open_scripts

    @property
    def refusals(self):
        return [request.refusal for request in self.requests if request.refusal]

    def takes(self, request):
        texts = (getattr(entry, "text", "") for entry in request.entries)
        return self._when.encode() in request.raw or any(self._when in text for text in texts)

    def reply(self, request):
        if callable(self._replies):
            return self._replies(request)
        if not self._replies:
            raise Refusal("no_reply", "The stand-in's script has no reply left.")
        return self._replies.pop(0)

    def __enter__(self):
        self._open_scripts.append(self)
        return self

    def __exit__(self, error_type, error, _):
        self._open_scripts.remove(self)
        refused = [request for request in self.requests if request.refusal]
        if refused and not self._refusals_expected:
            message = f"The stand-in refused {len(refused)}, the first being {refused[0]}"
            if error is None:
                raise AssertionError(message)
            error.add_note(message)


class StandIn:
    """Serves from a thread of this process. `default` answers the requests that no script takes."""

    def __init__(self, default=improvise, port=0):
        # Every refusal so far, whether a script took the request or not.
        self.refusals = []
        self._default, self._scripts, self._kept = default, [], {}
        self._socket = socket.create_server(("127.0.0.1", port), backlog=4096)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        config = uvicorn.Config(
            self.serve,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="critical",
            access_log=False,
            backlog=4096,
            timeout_keep_alive=3600,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],), daemon=True)
        self._thread.start()

    def env(self):
        return env(self.url)

    def script(self, replies, when="", refusals_expected=False):
        """To be used in a `with` statement."""
        return Script(replies, when, refusals_expected, self._scripts)

    def close(self):
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    async def serve(self, scope, receive, send):
        connection = Connection(receive, send)
        if (raw := await connection.read()) is None:
            return
        path, query = scope["path"], scope["query_string"].decode()
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        request = Request("", f"{path}?{query}" if query else path, headers, raw)
        for kind in FORMATS:
            managed = kind.managed_path and re.search(kind.managed_path, path)
            if managed or re.search(kind.path, path):
                request.format = kind.name
                await self._answer(kind(request, self._kept), connection, managed and scope["method"])
                return
        self._refuse(request, Refusal("unknown_path", f"The stand-in does not serve {path}.", 404))
        await connection.send_json(404, {"error": {"code": 404, "message": request.refusal.message}})

    async def _answer(self, exchange, connection, managing_method):
        request = exchange.request
        try:
            _admit(exchange)
            if managing_method:
                await connection.send_json(200, exchange.manage(managing_method))
                return
            try:
                exchange.read()
            except (KeyError, TypeError, AttributeError) as error:
                raise Refusal("malformed", f"A field is missing or of the wrong type: {error!r}") from error
            script = self._record(request)
            reply = script.reply(request) if script else self._default(request)
            await Reply(exchange, connection).send(reply if isinstance(reply, list | tuple) else [reply])
            return
        except Refusal as refusal:
            self._refuse(request, refusal)
        except Exception:
            self._refuse(request, Refusal("broken_script", traceback.format_exc()))
        await connection.send_json(request.refusal.status, exchange.error_body(request.refusal))

    def _record(self, request):
        """Gives the script that takes the request, if there is one."""
        script = next((script for script in self._scripts[::-1] if script.takes(request)), None)
        if script and not any(recorded is request for recorded in reversed(script.requests)):
            script.requests.append(request)
        return script

    def _refuse(self, request, refusal):
        request.refusal = refusal
        self.refusals.append(refusal)
        self._record(request)
        print(f"The stand-in refused {request.path}: {refusal.rule}: {refusal.message}", file=sys.stderr)


def _admit(exchange):
    if exchange.key() != API_KEY:
        raise Refusal("wrong_key", *exchange.wrong_key)
    try:
        # Unlike the standard library's decoder, this one refuses half of a surrogate pair.
        exchange.request.body = msgspec.json.decode(exchange.request.raw or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal("invalid_json", exchange.invalid_json) from error
