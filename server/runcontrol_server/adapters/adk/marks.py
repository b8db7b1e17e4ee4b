"""Which tools and agents may be entered again by a later attempt."""

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.llm.task._finish_task_tool import FinishTaskTool
from google.adk.tools._node_tool import NodeTool
from google.adk.tools.agent_tool import AgentTool, _SingleTurnAgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.exit_loop_tool import exit_loop
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.adk.tools.transfer_to_agent_tool import TransferToAgentTool, transfer_to_agent
from google.adk.workflow import BaseNode, Workflow

from runcontrol_server.adapters.common.calls import safety_of_hints
from runcontrol_server.agent import Safety, is_replayable, safety_of

_STOCK_CODE = {kind._run_async_impl for kind in (LlmAgent, SequentialAgent, ParallelAgent, LoopAgent)}
_ACTION_TOOLS = (TransferToAgentTool, SetModelResponseTool, FinishTaskTool)


def is_custom(node: BaseNode) -> bool:
    return isinstance(node, BaseAgent) and (
        type(node)._run_async_impl not in _STOCK_CODE or replaces_lifecycle(node)
    )


def replaces_lifecycle(node: BaseNode) -> bool:
    return isinstance(node, BaseAgent) and type(node).run_async is not BaseAgent.run_async


def is_opaque(node: BaseNode) -> bool:
    """Its position is in its own code, which may have effects and so must not run twice."""
    return (
        isinstance(node, BaseAgent)
        and is_custom(node)
        and not (is_replayable(node._run_async_impl) or is_replayable(node.run_async))
    )


def has_steps(tool: BaseTool, private: bool) -> bool:
    """All that the tool does is done in steps and calls of their own, so a later attempt can go on in it."""
    if isinstance(tool, AgentTool):
        is_stock = type(tool).run_async in (AgentTool.run_async, _SingleTurnAgentTool.run_async)
        return is_stock and not is_opaque(tool.agent)
    # A finished node's events are put back only into the run's own session.
    return type(tool) is NodeTool and isinstance(tool.node, Workflow) and not private


def safety(tool: BaseTool) -> Safety | None:
    node = getattr(tool, "node", None)
    function = getattr(tool, "func", None) or getattr(node, "_func", None)
    if mark := safety_of(tool, node, function, getattr(function, "func", None), tool.run_async):
        return mark
    # These only set an action, which is stored with their result.
    if function in (exit_loop, transfer_to_agent) or type(tool) in _ACTION_TOOLS:
        return "safe_to_repeat"
    if hints := getattr(getattr(tool, "raw_mcp_tool", None), "annotations", None):
        fields = hints.model_dump(by_alias=True)
        return safety_of_hints(fields.get("readOnlyHint"), fields.get("idempotentHint"))
    return None
