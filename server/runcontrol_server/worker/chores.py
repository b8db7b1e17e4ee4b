"""Work for a session that is no run's, such as an undo action. It is stopped and cleaned up like a run."""

import asyncio
import inspect
import pkgutil

from runcontrol_server.agent import AgentError
from runcontrol_server.contract import jsontext
from runcontrol_server.contract.reports import Chore


async def perform(chore: Chore) -> None:
    try:
        function = pkgutil.resolve_name(chore.function)
    except (AttributeError, ImportError):
        raise AgentError(f"The served code has no function {chore.function}") from None
    args = jsontext.loads(chore.args_json)
    on_loop = inspect.iscoroutinefunction(function)
    result = function(**args) if on_loop else await asyncio.to_thread(function, **args)
    if inspect.isawaitable(result):
        await result
