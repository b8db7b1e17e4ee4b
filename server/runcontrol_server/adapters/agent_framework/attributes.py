"""An executor's attributes, which the framework checkpoints only if the executor saves them itself."""

from contextlib import suppress
from typing import Any

from agent_framework import Executor

from runcontrol_server.adapters.agent_framework.pickles import Pickles

ATTRIBUTES = "_runcontrol_attributes"
_OF_THE_FRAMEWORK = ("_handler", "_response_handler", "_execution_lock")


def are_unsaved(executor: Executor) -> bool:
    kind = type(executor)
    is_own = not kind.__module__.startswith("agent_framework")
    return is_own and kind.on_checkpoint_save is Executor.on_checkpoint_save


def save_changes(executor: Executor, original: Executor, pickles: Pickles) -> None:
    """Without this, a count or a list of results would start afresh when its run moved to another process."""

    async def save() -> dict[str, Any]:
        changed = {
            name: value
            for name, value in vars(executor).items()
            if name not in hooks and not name.startswith(_OF_THE_FRAMEWORK)
            if _differs(vars(original), name, value) and pickles.try_encode([value])
        }
        return {ATTRIBUTES: changed} if changed else {}

    async def restore(state: dict[str, Any]) -> None:
        vars(executor).update(state.get(ATTRIBUTES, {}))

    hooks = {"on_checkpoint_save": save, "on_checkpoint_restore": restore}
    vars(executor).update(hooks)


def _differs(attributes: dict[str, Any], name: str, value: Any) -> bool:
    # Comparing an array raises this, and only a new attribute has no key.
    with suppress(ValueError, KeyError):
        return attributes[name] is not value and bool(attributes[name] != value)
    return True
