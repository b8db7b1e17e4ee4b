"""Keeps an agent's MCP servers connected for all the runs of a worker."""

from typing import Any

from agent_framework import AgentContext, AgentMiddleware

from runcontrol_server.adapters.agent_framework.context import Next, current
from runcontrol_server.adapters.agent_framework.progress import Progress
from runcontrol_server.agent import shared


class ConnectServers(AgentMiddleware):
    """The framework would connect them as part of the run, and never notices that one has died."""

    async def process(self, context: AgentContext, call_next: Next) -> None:
        agent: Any = context.agent
        # A connection's tasks inherit this context, and must not keep the run.
        token = current.set(None)
        try:
            with shared(), Progress(None).entered():
                for server in agent.mcp_tools:
                    await _connect(agent, server, context.function_invocation_kwargs)
        finally:
            current.reset(token)
        await call_next()


async def _connect(agent: Any, server: Any, kwargs: dict[str, Any]) -> None:
    if not server.is_connected:
        await server._prepare_for_run(kwargs)
        await agent._async_exit_stack.enter_async_context(server)
    elif _has_died(server._connection):
        await server._recover_connection_after_loss(
            operation="the start of a run", inner_exception=ConnectionError(), load_configured=True
        )


def _has_died(connection: Any) -> bool:
    """The current protocol has no ping, and reading this costs a run no round trip."""
    return connection.is_framework_owned and getattr(connection.client.session._dispatcher, "_closed", False)
