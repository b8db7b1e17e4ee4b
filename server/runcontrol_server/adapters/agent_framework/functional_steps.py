"""A `@step` of a functional workflow. One that an earlier attempt finished gives its result again."""

import copy
from collections.abc import Callable
from typing import Any

from agent_framework._workflows._functional import _active_run_ctx

from runcontrol_server.adapters.agent_framework.context import Hosting
from runcontrol_server.adapters.agent_framework.pickles import Pickles
from runcontrol_server.adapters.agent_framework.progress import enclosing


async def run_step(
    hosting: Hosting, call: Callable[..., Any], step: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for calling a step. The framework still keeps the result for its own replays."""
    context, outer, pickles = _active_run_ctx.get(), enclosing.get(), hosting.pickles
    if context is None or pickles is None or not outer.is_kept:
        return await call(step, *args, **kwargs)
    identity = step._get_replay_identity(args, kwargs)
    progress = outer.begin(f"step {step.name} {identity[1][:16] if identity else ''}")
    under_way = hosting.run.step(within=hosting.unstored)

    async def once(*args: Any, **kwargs: Any) -> Any:
        if "finished" in progress.value:
            return _repeat(context, pickles.decode(progress.value["finished"], set()))
        before, first_request = _pickled_state(context, pickles), context._auto_request_info_index
        with progress.entered():
            result = await step._func(*args, **kwargs)
        changed = [key for key, now in _pickled_state(context, pickles).items() if now != before.get(key)]
        finished = {
            "number": hosting.progress.value.get("finished_steps", 0) + 1,
            "result": result,
            "state": {key: context._state[key] for key in changed},
            "requests": context._auto_request_info_index - first_request,
        }
        if stored := pickles.try_encode(finished):
            with hosting.document.together():
                progress.replace({"finished": stored})
                hosting.progress.update(finished_steps=finished["number"])
        elif not under_way.outer and not context._is_concurrent_execution():
            hosting.defer_pauses()
        return result

    stand_in = copy.copy(step)
    stand_in._func, stand_in._get_replay_identity = once, lambda *_: identity
    async with under_way:
        return await call(stand_in, *args, **kwargs)


def _repeat(context: Any, finished: dict[str, Any]) -> Any:
    """Parallel steps come here in another order than they ended in, and the last one's write must stand."""
    writers = vars(context).setdefault("runcontrol_writers", {})
    for key, value in finished["state"].items():
        if writers.get(key, 0) < finished["number"]:
            writers[key], context._state[key] = finished["number"], value
    context._auto_request_info_index += finished["requests"]
    return finished["result"]


def _pickled_state(context: Any, pickles: Pickles) -> dict[str, Any]:
    """A step can change a value in place. One that cannot be stored is known by its identity."""
    return {key: pickles.try_encode([value]) or id(value) for key, value in context._state.items()}
