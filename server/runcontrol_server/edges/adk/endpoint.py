"""The table of ADK's routes, and what every request to one goes through."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from functools import cache
from urllib.parse import quote, unquote

from starlette.datastructures import QueryParams
from starlette.routing import BaseRoute, Route, compile_path
from starlette.types import Receive, Scope, Send

from runcontrol_server.contract.settings import Settings
from runcontrol_server.control.service import Service
from runcontrol_server.edges.adk import apps, artifacts, runs, sessions
from runcontrol_server.edges.adk.replies import Problem, Reply, problem_of
from runcontrol_server.edges.adk.request import Options, Request
from runcontrol_server.edges.http.admission import caller_of

Handler = Callable[[Request], Awaitable[None]]

_USER = "/apps/{app}/users/{user}"
_SESSION = _USER + "/sessions/{session}"
_ARTIFACT = _SESSION + "/artifacts/{artifact:path}"
# The first that fits is taken, since an artifact's name can have slashes.
_ROUTES: dict[str, dict[str, Handler]] = {
    "/run_sse": {"POST": runs.run_sse},
    "/run": {"POST": runs.run},
    _USER + "/sessions": {"GET": sessions.list_all, "POST": sessions.create},
    _SESSION: {
        "GET": sessions.get,
        "POST": sessions.create_with_id,
        "PATCH": sessions.update,
        "DELETE": sessions.delete,
    },
    _SESSION + "/rewind": {"POST": sessions.rewind},
    _SESSION + "/artifacts": {"GET": artifacts.list_names, "POST": artifacts.save},
    _ARTIFACT + "/versions/{version}/metadata": {"GET": artifacts.describe},
    _ARTIFACT + "/versions/metadata": {"GET": artifacts.describe_versions},
    _ARTIFACT + "/versions/{version}": {"GET": artifacts.load},
    _ARTIFACT + "/versions": {"GET": artifacts.list_versions},
    _ARTIFACT: {"GET": artifacts.load_by_query, "DELETE": artifacts.delete},
    _USER + "/memory": {"PATCH": runs.add_to_memory},
    "/apps/{app}/app-info": {"GET": apps.describe},
    "/list-apps": {"GET": apps.list_all},
    "/version": {"GET": apps.version},
}
# ADK takes these without the /apps/APP of its default app.
_SHORT_FORMS = ("/users/", "/app-info")


@cache
def _patterns() -> list[tuple[re.Pattern[str], dict[str, Handler]]]:
    return [(compile_path(path)[0], handlers) for path, handlers in _ROUTES.items()]


async def _handle(request: Request, method: str, path: str) -> None:
    """`path` is still percent-encoded, so that an id can have a slash."""
    if path.startswith(_SHORT_FORMS) and (app := await request.default_app()):
        path = f"/apps/{quote(app, safe='')}{path}"
    problem = Problem(404, "Not Found")
    for pattern, handlers in _patterns():
        if not (match := pattern.match(path.removesuffix("/"))):
            continue
        if method not in handlers:
            problem = Problem(405, "Method Not Allowed")
            continue
        for name, value in match.groupdict().items():
            setattr(request, name, unquote(value))
        request.caller.user(request.user)
        return await handlers[method](request)
    raise problem


def options_of(settings: Settings) -> Options:
    return Options(os.environ.get("ADK_DEFAULT_APP_NAME", ""), settings.adk_auto_create_session)


class AdkEndpoint:
    def __init__(self, service: Service, settings: Settings) -> None:
        self._service = service
        self._options = options_of(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, query = Reply(scope, send), QueryParams(scope["query_string"])
        request = Request(
            self._service, caller_of(scope), self._options, reply, query, (await receive())["body"]
        )
        # Cancelling the answer closes its StartRun call, which stops the run.
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(request, scope))
            while (await receive())["type"] != "http.disconnect":
                pass
            answering.cancel()

    async def _answer(self, request: Request, scope: Scope) -> None:
        reply = request.reply
        try:
            with request.caller.call:
                await _handle(request, scope["method"], scope["raw_path"].decode(errors="replace"))
        except Exception as error:
            if not (reply.is_event_stream and reply.is_open):
                await reply.fail(problem_of(error))
                return
            await reply.write(runs.frame_of(error))
        await reply.close()


def adk_routes(service: Service, settings: Settings) -> list[BaseRoute]:
    endpoint = AdkEndpoint(service, settings)
    paths = [path for path in _ROUTES if not path.startswith("/apps/")]
    return [
        Route(path, endpoint) for path in (*paths, "/apps/{rest:path}", "/users/{rest:path}", "/app-info")
    ]
