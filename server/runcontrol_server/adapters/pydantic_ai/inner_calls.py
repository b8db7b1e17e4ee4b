"""The calls of an agent inside a tool. Their ids tell which call they are part of.

A marked tool that was cut off runs again, and its agent's model then gives new ids. Each call that the agent
repeats is found among those that it made before, and not among the like calls of the run's other tools.
"""

from hashlib import blake2b
from uuid import uuid4

from runcontrol_server.adapters.common.attempts import earlier_ids
from runcontrol_server.agent import Run


def new_inner_id(outer_id: str) -> str:
    return f"{_prefix(outer_id)}{uuid4().hex[:12]}"


def earlier_inner_ids(run: Run, outer_id: str) -> set[str]:
    """For `recall(among=)`. Code outside any tool has no `outer_id`, and so no earlier calls."""
    if not (outer_id and run.attempts):
        return set()
    prefix = _prefix(outer_id)
    return {call_id for call_id in earlier_ids(run) if call_id.startswith(prefix)}


def _prefix(outer_id: str) -> str:
    return f"call_{blake2b(outer_id.encode(), digest_size=6).hexdigest()}"
