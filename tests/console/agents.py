"""Agents that only the console's tests need."""

from runcontrol_server.agent import NO_EDITS


async def strict(run):
    """Asks to approve a call whose arguments cannot be edited."""
    run.request_approval(run.tool("unlock", {"door": 1}), parameters=NO_EDITS)
