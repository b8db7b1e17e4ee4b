"""An MCP stdio server. It uses no library, so that it starts at once, and shows what it was sent."""

import json
import sys

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("refuse", "wait")]
# The file in which each call of `wait` notes what becomes of it, by the request's id.
waiting = {}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def note(request_id, line):
    with open(waiting[request_id], "a") as file:
        print(line, file=file)


for message in map(json.loads, sys.stdin):
    request_id, params = message.get("id"), message.get("params", {})
    match message["method"], params.get("name"):
        case "initialize", _:
            about = {"serverInfo": {"name": "test", "version": "1"}, "capabilities": {"tools": {}}}
            send(id=request_id, result={"protocolVersion": params["protocolVersion"], **about})
        case "tools/list", _:
            send(id=request_id, result={"tools": TOOLS})
        case "tools/call", "wait":
            waiting[request_id] = params["arguments"]["path"]
            note(request_id, "waiting")
        case "tools/call", "refuse":
            send(
                id=request_id,
                result={"content": [{"type": "text", "text": "no such order"}], "isError": True},
            )
        case "notifications/cancelled", _:
            note(params["requestId"], "cancelled")
        case _ if request_id is not None:
            send(id=request_id, error={"code": -32601, "message": "Method not found"})
