"""The tools that the caller runs, offered to every agent that is able to pause."""

from typing import Any

from google.adk.agents import Context
from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.genai import types

from runcontrol_server.agent import AgentError, ClientTool, Run


class CallersTool(BaseTool):
    """A long-running tool that returns nothing, which is how an ADK tool pauses its agent."""

    def __init__(self, tool: ClientTool) -> None:
        super().__init__(name=tool.name, description=tool.description, is_long_running=True)
        self._parameters = tool.parameters

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration(
            name=self.name, description=self.description, parameters_json_schema=self._parameters
        )

    async def run_async(self, **_: Any) -> None:
        return None


class OfferClientTools(BasePlugin):
    def __init__(self, run: Run) -> None:
        super().__init__("runcontrol_client_tools")
        self._session_id = run.session_id
        self._tools: list[BaseTool] = [CallersTool(tool) for tool in run.input.tools]

    async def before_model_callback(self, *, callback_context: Context, llm_request: LlmRequest) -> None:
        # An AgentTool's agent has a session of its own, which cannot be resumed.
        if callback_context.session.id == self._session_id:
            for tool in self._tools:
                if tool.name in llm_request.tools_dict:
                    raise AgentError(
                        f"The client tool {tool.name!r} has the name of one of the agent's tools"
                    )
            llm_request.append_tools(self._tools)
