"""ADK's pauses as interrupts, and their answers as the function responses that resume it."""

from collections import defaultdict
from typing import Any

from google.genai import types
from jsonschema import Draft202012Validator

from runcontrol_server.adapters.adk.calls import Calls
from runcontrol_server.adapters.adk.open_calls import (
    CONFIRMATION,
    CREDENTIAL,
    DECLINED,
    INPUT,
    OpenCall,
    Origin,
)
from runcontrol_server.adapters.adk.sessions import SessionService
from runcontrol_server.adapters.common.adk_rest import Request
from runcontrol_server.agent import Answer, Run

_AUTH_TYPES = ["apiKey", "http", "oauth2", "openIdConnect", "serviceAccount"]
_CREDENTIAL_SCHEMA = {
    "type": "object",
    "properties": {
        "exchangedAuthCredential": {
            "type": "object",
            "properties": {"authType": {"enum": _AUTH_TYPES}},
            "required": ["authType"],
        }
    },
    "required": ["exchangedAuthCredential"],
}
_is_schema = Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid


def raise_interrupts(run: Run, sessions: SessionService, calls: Calls) -> None:
    for request in sessions.open_calls.values():
        if request.long_running and not request.held and request.id not in calls.closed:
            _raise(run, request, calls)


def call_id_of(request: OpenCall) -> str:
    """The id of the tool call that waits for the answer."""
    if request.name == CONFIRMATION:
        return str(request.args["originalFunctionCall"]["id"])
    return request.args.get("functionCallId", "") if request.name == CREDENTIAL else request.id


def question(request: OpenCall, gates_a_call: bool) -> dict[str, Any]:
    """The arguments of `run.interrupt`, but for the call, and for an approval's schema."""
    args, context = request.args, {"request": request.id, "call": call_id_of(request)}
    if request.name == CONFIRMATION or (request.name == INPUT and gates_a_call):
        if request.name == CONFIRMATION:
            hint, payload = args["toolConfirmation"].get("hint", ""), args["toolConfirmation"].get("payload")
        else:
            hint, payload = args["message"], args["payload"].get("confirmation_payload")
        return {
            # ADK's stock hint is about its own wire format.
            "message": "" if hint.startswith("Please approve or reject the tool call") else hint,
            "reason": "tool_call",
            "metadata": None if payload is None else {"payload": payload},
            "context": {**context, "payload": payload},
        }
    if request.name == CREDENTIAL:
        return {
            "message": args.get("message") or "The agent needs a credential.",
            "reason": "adk:credential",
            "schema": _CREDENTIAL_SCHEMA,
            "context": context,
            "metadata": {"authConfig": args.get("authConfig")},
            "secret": True,
        }
    if request.name == INPUT:
        # A model writes this schema. One that is not valid would make the question unanswerable.
        schema = args.get("response_schema")
        return {
            "message": str(args.get("message") or ""),
            "reason": "input_required",
            "schema": schema if _is_schema(schema) else None,
            "context": context,
            "metadata": None if args.get("payload") is None else {"payload": args["payload"]},
        }
    return {
        "message": f"{request.name} is waiting for its result.",
        "reason": "adk:long_running",
        "context": context,
        "metadata": None if request.interim is None else {"result": request.interim},
    }


def _raise(run: Run, request: OpenCall, calls: Calls) -> None:
    use, parameters = calls.waiting.get(call_id_of(request), (None, None))
    asked = question(request, gates_a_call=use is not None)
    if asked["reason"] == "tool_call":
        del asked["reason"]
        original = request.args.get("originalFunctionCall", {})
        # A remote agent's call never passed through this process.
        use = use or run.tool(original["name"], original.get("args"), id=original["id"])
        run.request_approval(use, parameters=parameters, **asked)
    elif asked["reason"] == "adk:long_running":
        is_callers = use is None and any(offered.name == request.name for offered in run.input.tools)
        use = use or run.tool(request.name, request.args, id=request.id, author=request.origin.author)
        if is_callers:
            run.request_client_tool(use, context=asked["context"])
        else:
            run.interrupt(call=use, **asked)
    else:
        run.interrupt(call=use, **asked)


def responses(run: Run, sessions: SessionService, native: Request | None) -> dict[Origin, list[types.Part]]:
    """The answers, by the agent that waits for them."""
    parts: dict[Origin, list[types.Part]] = defaultdict(list)
    # A run that proceeds has the answers of an earlier request.
    native = native if native and native.responses else None
    for answer in run.answers:
        request = sessions.open_calls[answer.context["request"]]
        if request.name == CREDENTIAL:
            sessions.vault.learn(answer.payload)
            if answer.cancelled and answer.call:
                parts[request.origin].append(sessions.open_calls[answer.call.id].response(DECLINED))
        elif answer.reason == "adk:long_running" and not answer.cancelled:
            run.tool_result(request.id, answer.payload)
        part = _as_sent(request, answer, native) if native else request.response(_value(request, answer))
        parts[request.origin].append(part)
    return parts


def _as_sent(request: OpenCall, answer: Answer, native: Request) -> types.Part:
    """The function response of a caller of ADK's REST API."""
    if answer.reason == "tool_call":
        value = answer.payload["response"]
    else:
        value = answer.payload if request.id in native.unwrapped else _value(request, answer)
    fields = {
        "name": request.name,
        **native.responses.get(request.id, {}),
        "id": request.id,
        "response": value,
    }
    return types.Part.model_validate({"function_response": fields})


def _value(request: OpenCall, answer: Answer) -> Any:
    if answer.reason == "tool_call":
        payload = (answer.payload or {}).get("payload", answer.context["payload"])
        return {"confirmed": answer.approved, "payload": payload}
    if answer.cancelled:
        return DECLINED
    if request.name == CREDENTIAL:
        credential = answer.payload["exchangedAuthCredential"]
        return {**request.args["authConfig"], "exchangedAuthCredential": credential}
    return {"result": answer.payload} if request.name == INPUT else answer.payload
