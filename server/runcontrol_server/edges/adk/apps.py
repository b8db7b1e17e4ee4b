"""The routes that tell of the server and its apps."""

import platform
from importlib import metadata
from typing import Any

import msgspec
from pydantic import TypeAdapter, ValidationError

from runcontrol_server.adapters.common.adk_rest import Inquiry
from runcontrol_server.edges.adk import bodies
from runcontrol_server.edges.adk.replies import Problem
from runcontrol_server.edges.adk.request import Request


async def version(request: Request) -> None:
    if not await request.apps():
        raise Problem(404, "This server has no ADK agent")
    versions = {"version": metadata.version("google-adk"), "language_version": platform.python_version()}
    await request.reply.write_json({**versions, "language": "python"})


async def _info(request: Request, app: str, inquiry: Inquiry) -> dict[str, Any]:
    (answer,) = await request.service.inquire(app, msgspec.json.encode(inquiry), request.caller)
    return {"name": app, **msgspec.json.decode(answer)}


async def list_all(request: Request) -> None:
    given, apps = request.query.get("detailed", "false"), await request.apps()
    try:
        detailed = TypeAdapter(bool).validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise bodies.unprocessable(
            problem["type"], ["query", "detailed"], problem["msg"], input=given
        ) from None
    if detailed:
        await request.reply.write_json({"apps": [await _info(request, app, Inquiry("app")) for app in apps]})
    else:
        await request.reply.write_json(apps)


async def describe(request: Request) -> None:
    if request.caller.user_id:
        raise Problem(403, "A caller that is tied to a user cannot read an app's instructions and tools")
    await request.check_app()
    await request.reply.write_json(await _info(request, request.app, Inquiry("agents")))
