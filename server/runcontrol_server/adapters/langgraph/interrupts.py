"""A graph's pauses as the run's interrupts, and their answers as what the graph resumes with."""

from collections.abc import Collection, Iterator
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.prebuilt import ToolNode
from langgraph.types import Interrupt

from runcontrol_server.adapters.langgraph import messages
from runcontrol_server.adapters.langgraph.calls import Calls, Pause
from runcontrol_server.adapters.langgraph.records import task_of
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.agent import NO_EDITS, Answer, Run, ToolResult

_DECISIONS = ("approve", "edit", "reject", "respond")


def ask(run: Run, shape: Shape, calls: Calls) -> None:
    if not calls.pauses:
        message = "The graph is at a breakpoint. Any answer lets it go on."
        run.interrupt(message, reason="langgraph:breakpoint", context={"kind": "breakpoint"})
    for interrupt, pause in calls.pauses.values():
        reviews = _reviews(interrupt, pause)
        origin = {"id": interrupt.id, "task": task_of(pause.ns)}
        for call, description, allowed in reviews:
            use = run.tool(call["name"], call["args"], id=call["id"], author=pause.author)
            kind = "batch" if "action_requests" in interrupt.value else "review"
            context = {"kind": kind, "allowed": allowed, **origin}
            if {"approve", "edit"}.isdisjoint(allowed):
                run.interrupt(description, schema={"type": "string"}, call=use, context=context)
            else:
                parameters = _parameters(shape, call["name"]) if "edit" in allowed else NO_EDITS
                run.request_approval(use, parameters=parameters, message=description, context=context)
        if not reviews:
            own = pause.call
            run.interrupt(
                _question(interrupt.value),
                schema=interrupt.response_schema,
                metadata={"value": interrupt.value},
                call=run.tool(own.name, own.args, id=own.id, author=own.author) if own else None,
                context={"kind": "tool" if own else "node", **origin},
            )


def _question(value: Any) -> str:
    texts = [value.get(key) for key in ("message", "question")] if isinstance(value, dict) else [value]
    return next((text for text in texts if isinstance(text, str)), "")


def _reviews(interrupt: Interrupt, pause: Pause) -> list[tuple[Any, str, list[str]]]:
    """For an interrupt of LangChain's human-in-the-loop middleware: each call, its text and its decisions."""
    if pause.call:
        return []
    match interrupt.value:
        case {"type": "tool_approval", "tool_call_id": str(id), "name": str(name), "args": args}:
            constants = set(_decision_types(interrupt.response_schema))
            allowed = [decision for decision in _DECISIONS if decision in constants]
            call = {"id": id, "name": name, "args": args}
            return [(call, interrupt.value.get("description", ""), allowed)] if allowed else []
        case {"action_requests": list(actions), "review_configs": list(configs)}:
            # The request has no call ids, but lists some of the last message's calls in their order.
            asked = [message for message in messages.written(pause.input) if isinstance(message, AIMessage)]
            candidates = iter(asked[-1].tool_calls if asked else [])
            wanted = [(action.get("name"), action.get("args")) for action in actions]
            found = [
                next((call for call in candidates if (call["name"], call["args"]) == pair), None)
                for pair in wanted
            ]
            if all(found) and len(configs) == len(actions):
                return [
                    (call, action.get("description", ""), list(config["allowed_decisions"]))
                    for call, action, config in zip(found, actions, configs, strict=True)
                ]
    return []


def _decision_types(schema: Any) -> Iterator[Any]:
    for variant in [schema, *schema.get("$defs", {}).values()] if isinstance(schema, dict) else []:
        yield variant.get("properties", {}).get("type", {}).get("const")


def _parameters(shape: Shape, name: str) -> dict[str, Any] | None:
    for graph in shape.graphs():
        for node in graph.nodes.values():
            if isinstance(node.bound, ToolNode) and (tool := node.bound.tools_by_name.get(name)):
                parameters: dict[str, Any] = convert_to_openai_tool(tool)["function"]["parameters"]
                return parameters
    return None


def resume_values(run: Run, calls: Calls, answered: Collection[str]) -> dict[str, Any]:
    """By interrupt id. The answer to a tool's own interrupt goes to its call instead.

    The tasks in `answered` got theirs in an earlier attempt, and would take them for their next questions.
    """
    values: dict[str, Any] = {}
    for answer in run.answers:
        kind, id, call = answer.context["kind"], answer.context.get("id"), answer.call
        if call and answer.refused:
            calls.refusals[call.id] = answer.refusal
        if kind != "tool" and answer.context.get("task") in answered:
            continue
        if kind == "batch":
            values.setdefault(id, {"decisions": []})["decisions"].append(_decision(run, answer))
        elif kind == "review":
            values[id] = _decision(run, answer)
        elif kind == "node":
            values[id] = answer.payload
        elif kind == "tool" and call:
            for kept in calls.kept.calls:
                if kept.id == call.id:
                    kept.answers.append(answer.payload)
    return values


def _decision(run: Run, answer: Answer) -> dict[str, Any]:
    call, allowed = answer.call, answer.context["allowed"]
    assert call
    if answer.refused and "reject" in allowed:
        return {"type": "reject", "message": answer.refusal}
    if answer.reason != "tool_call":
        text = "The user declined to answer." if answer.refused else answer.payload
        run.tool_result(call.id, text)
        return {"type": "respond" if "respond" in allowed else "reject", "message": text}
    # Where the middleware takes no rejection, the call goes on to its tool and is refused there.
    if answer.edited or "approve" not in allowed:
        return {"type": "edit", "edited_action": {"name": call.name, "args": call.args}}
    return {"type": "approve"}


def ask_client(run: Run, history: list[Any]) -> bool:
    """A graph hands calls to its caller by ending without their results."""
    names = {tool.name for tool in run.input.tools}
    theirs = [call for _, call in messages.open_calls(history) if call["name"] in names]
    for call in theirs:
        run.request_client_tool(
            run.tool(call["name"], call["args"], id=call["id"]), context={"kind": "client"}
        )
    return bool(theirs)


def client_results(run: Run) -> list[ToolMessage]:
    results = []
    for answer in run.answers:
        if (call := answer.call) and answer.context["kind"] == "client":
            results.append(
                messages.refusal_message(call.name, call.id, answer.refusal)
                if answer.cancelled
                else messages.tool_message(call.name, ToolResult(call.id, "succeeded", answer.payload, None))
            )
    return results
