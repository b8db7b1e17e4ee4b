"""Each framework's own runner, in the caller's process, as a client like those of `bench.clients`."""


class Alone:
    """It stores nothing, so each turn is the first."""

    def __init__(self, address):
        pass

    async def session(self):
        return {}

    async def close(self):
        pass


class AdkAlone(Alone):
    def __init__(self, address):
        from google.adk.agents.run_config import RunConfig, StreamingMode
        from google.adk.runners import InMemoryRunner
        from google.genai.types import UserContent

        from bench.agents.real.on_adk import agent

        self.runner, self.content = InMemoryRunner(agent), UserContent
        self.config = RunConfig(streaming_mode=StreamingMode.SSE)

    async def session(self):
        return await self.runner.session_service.create_session(app_name=self.runner.app_name, user_id="user")

    async def turn(self, session, text):
        async for event in self.runner.run_async(
            user_id="user", session_id=session.id, new_message=self.content(text), run_config=self.config
        ):
            if event.partial and event.content.parts[0].text:
                yield event.content.parts[0].text


class LangGraphAlone(Alone):
    async def turn(self, session, text):
        from bench.agents.real.on_langgraph import agent

        async for chunk, _ in agent.astream({"messages": [("user", text)]}, stream_mode="messages"):
            if chunk.type != "tool":
                yield chunk.text


class PydanticAiAlone(Alone):
    async def turn(self, session, text):
        from bench.agents.real.on_pydantic_ai import agent

        async with agent.run_stream_events(text) as events:
            async for event in events:
                if event.event_kind == "part_start" and event.part.part_kind == "text":
                    yield event.part.content
                elif event.event_kind == "part_delta" and event.delta.part_delta_kind == "text":
                    yield event.delta.content_delta

    async def execute(self, session, text):
        from bench.agents.real.on_pydantic_ai import agent

        return (await agent.run(text)).output


class OpenAiAgentsAlone(Alone):
    async def turn(self, session, text):
        from agents import Runner

        from bench.agents.real.on_openai_agents import agent

        async for event in Runner.run_streamed(agent, text).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta


class AgentFrameworkAlone(Alone):
    async def turn(self, session, text):
        from bench.agents.real.on_agent_framework import agent

        async for update in agent.run(text, session=agent.create_session(), stream=True):
            for content in update.contents:
                if content.type == "text" and content.merge_mode == "append":
                    yield content.text


class Dbos(Alone):
    """The Pydantic AI agent in a DBOS workflow. `address` is the database's."""

    def __init__(self, address):
        from dbos import DBOS
        from pydantic_ai import Agent
        from pydantic_ai.durable_exec.dbos import DBOSDurability

        from bench.agents.real import look_up

        DBOS(config={"name": "bench", "system_database_url": address, "log_level": "ERROR"})
        # Only a tool that is a step is spared from running again after a crash.
        tools = [DBOS.step()(look_up)]
        agent = Agent("openai:gpt-4.1", name="weather", tools=tools, capabilities=[DBOSDurability()])

        @DBOS.workflow()
        async def workflow(text):
            return (await agent.run(text)).output

        self.workflow, self.dbos = workflow, DBOS
        DBOS.launch()

    async def execute(self, session, text):
        return await self.workflow(text)

    async def close(self):
        self.dbos.destroy()
