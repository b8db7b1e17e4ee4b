"""The messages in an input's data, and which of them an end user may give."""

from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langgraph.graph import add_messages

from runcontrol_server.adapters.langgraph.history import History
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.agent import AgentError, clone

# Providers take other blocks in a user's message too, such as a tool's result.
_USER_BLOCKS = (
    *("text", "text-plain", "image", "image_url", "audio", "video", "media", "file", "document"),
    *("input_text", "input_image", "input_audio", "input_file"),
)


def read(data: dict[str, Any], channel: str) -> list[BaseMessage]:
    given = clone(data.get(channel, []))
    try:
        return convert_to_messages(given if isinstance(given, list) else [given])
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        problem = str(error).partition("\n")[0]
        raise AgentError(f'The "{channel}" of the input\'s data are not messages: {problem}') from error


async def check_only_users(data: dict[str, Any], shape: Shape, history: History) -> None:
    """Holds the data of an untrusted input to the rule for a new session's earlier messages."""
    for channel in data:
        if channel == "messages" or getattr(shape.graph.channels[channel], "operator", None) is add_messages:
            given = read(data, channel)
            if not all(map(_is_users, given)):
                raise _refusal(f'give any but user messages in the "{channel}" of its data')
            # The reducer puts a message in the place of an earlier one that has its id.
            ids = {message.id for message in given if message.id}
            if ids and any(getattr(old, "id", None) in ids for old in await history.messages(channel)):
                raise _refusal("give a message the id of an earlier one")


def _is_users(message: BaseMessage) -> bool:
    blocks = (block for block in message.content if isinstance(block, dict))
    return type(message) is HumanMessage and all(block.get("type") in _USER_BLOCKS for block in blocks)


def _refusal(what: str) -> AgentError:
    return AgentError(f"A caller that is tied to a user cannot {what}, unless the server has --user-history")
