"""Mends a model's reply, in place, before the node that asked for it goes on."""

import json
from collections.abc import Iterator, Sequence, Set
from itertools import takewhile

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCallChunk
from langchain_core.messages.tool import invalid_tool_call

from runcontrol_server.adapters.common.calls import new_call_id
from runcontrol_server.adapters.common.text import is_blank
from runcontrol_server.agent import encodable


def mend(
    reply: AIMessage, call_chunks: Sequence[ToolCallChunk], prompt: Sequence[BaseMessage], earlier: Set[str]
) -> None:
    """`earlier` has the ids of the calls that earlier attempts made."""
    reply.content = encodable(reply.content)
    if reply.response_metadata.get("model_provider") == "anthropic":
        _drop_blank_strings(reply)
    elif reply.response_metadata.get("model_provider") == "openai":
        _drop_last_reasoning(reply)
    if reply.tool_calls:
        reply.tool_calls = encodable(reply.tool_calls)
        _invalidate_cut_calls(reply, call_chunks)
        _rename_repeated_ids(reply, prompt, earlier)


def _drop_blank_strings(reply: AIMessage) -> None:
    """Anthropic refuses blank text. Its client leaves out a blank block, but not a blank string."""
    if not isinstance(reply.content, str):
        reply.content = [part for part in reply.content if not (isinstance(part, str) and is_blank(part))]
    elif is_blank(reply.content):
        reply.content = ""


def _drop_last_reasoning(reply: AIMessage) -> None:
    """OpenAI refuses reasoning that nothing follows, as when the reasoning used up the token limit."""
    blocks = reply.content if isinstance(reply.content, list) else []
    while blocks and isinstance(blocks[-1], dict) and blocks[-1].get("type") == "reasoning":
        blocks.pop()


def _invalidate_cut_calls(reply: AIMessage, call_chunks: Sequence[ToolCallChunk]) -> None:
    """LangChain completes the JSON of streamed arguments, so that "pay 1000" could run as "pay 10"."""
    cut = {id: text for id, text in _arguments(call_chunks) if text and not _is_json(text)}
    # Anthropic gives a call that ran out of tokens with the arguments that it had so far.
    last = reply.content[-1] if reply.content else None
    if reply.response_metadata.get("stop_reason") == "max_tokens" and isinstance(last, dict):
        cut.setdefault(last.get("id"), "")
    reply.invalid_tool_calls += [
        invalid_tool_call(name=call["name"], args=cut[call["id"]], id=call["id"])
        for call in reply.tool_calls
        if call["id"] in cut
    ]
    reply.tool_calls = [call for call in reply.tool_calls if call["id"] not in cut]


def _arguments(call_chunks: Sequence[ToolCallChunk]) -> Iterator[tuple[str | None, str]]:
    """Each call's id and the text of its arguments. Only a call's first chunk is sure to have its id."""
    ids: dict[int | None, str | None] = {}
    parts: dict[tuple[int | None, str | None], list[str]] = {}
    for chunk in call_chunks:
        index = chunk.get("index")
        ids[index] = chunk.get("id") or ids.get(index)
        parts.setdefault((index, ids[index]), []).append(chunk.get("args") or "")
    return ((id, "".join(texts)) for (_, id), texts in parts.items())


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True


def _rename_repeated_ids(reply: AIMessage, prompt: Sequence[BaseMessage], earlier: Set[str]) -> None:
    """Some servers of OpenAI's Chat format give all calls one id, but each answer needs its own."""
    if not isinstance(reply.content, str):
        return
    turn = takewhile(lambda message: not isinstance(message, HumanMessage), reversed(prompt))
    taken = {call["id"] for message in turn if isinstance(message, AIMessage) for call in message.tool_calls}
    for call in reply.tool_calls:
        if call["id"] in taken or call["id"] in earlier:
            call["id"] = new_call_id()
        taken.add(call["id"])
