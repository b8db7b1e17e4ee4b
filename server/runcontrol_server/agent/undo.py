"""An undo action is stored as the name of a function and JSON arguments, and may be run days later."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.host import Host
from runcontrol_server.agent.values import AgentError, LimitExceeded, within
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.reports import AddUndo
from runcontrol_server.stored.v1 import stored_pb2 as stored


def add_undo(host: Host, call_id: str, function: Callable[..., object], args: Mapping[str, Any]) -> None:
    """Mistakes are found now, while the tool can still act on them, and not at the rewind."""
    name = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
    try:
        is_found = pkgutil.resolve_name(name) == function
    except (ValueError, AttributeError, ImportError):
        is_found = False
    if not is_found:
        raise AgentError(f"An undo action must be a function at the top level of a module, not {name}")
    try:
        inspect.signature(function).bind(**args)
        args_json = jsontext.dumps(args)
    except (TypeError, ValueError) as error:
        raise AgentError(f"The undo action {function.__name__} cannot take its arguments: {error}") from None
    within(limits.OUTPUT, len(args_json), "An undo action")
    call = pb.ToolCall(tool_call_id=call_id, name=function.__name__)
    action = stored.UndoAction(call=call, function=name, args_json=args_json).SerializeToString()
    if problem := host.ask_blocking(lambda id: AddUndo(id, action)):
        raise LimitExceeded(problem.decode())
