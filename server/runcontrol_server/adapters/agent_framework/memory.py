"""What an agent remembers: its `AgentSession`, kept in the run's document."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from agent_framework import (
    MESSAGE_INJECTION_PENDING_MESSAGES_STATE_KEY,
    Agent,
    AgentMiddlewareLayer,
    AgentResponse,
    AgentSession,
    ContextProvider,
    HistoryProvider,
    InMemoryHistoryProvider,
    Message,
    SupportsAgentRun,
)

from runcontrol_server.adapters.agent_framework import history
from runcontrol_server.adapters.agent_framework.history import Json
from runcontrol_server.adapters.agent_framework.progress import Progress
from runcontrol_server.adapters.agent_framework.records import Records
from runcontrol_server.adapters.agent_framework.sessions import PAUSE_KEYS
from runcontrol_server.adapters.agent_framework.state import PublicState
from runcontrol_server.adapters.common.files import is_history_untried
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.agent import AgentError, Document, json_text


def _blank(author: str) -> Json:
    # `busy` is true from the start of a turn until it has ended with nothing left to wait for.
    return {"author": author, "messages": [], "state": {}, "busy": False, "pause_keys": []}


async def recalled(document: Document) -> dict[str, Json]:
    """Each agent's memory, with a resume's edits made, or else with what an unfinished turn left out."""
    run = document.run
    memories: dict[str, Json] = dict(document.value.get("agents", {}))
    for answer in run.answers:
        if answer.call and answer.edited:
            occurrence = answer.context["content"]["function_call"].get("id")
            memories = history.edited(memories, answer.call, occurrence)
    repair = Repair.of(document)
    refused = await repair.refused_files()
    for key, memory in memories.items():
        if memory["busy"] and not run.answers:
            author = memory["author"]
            messages = await history.closed(memory["messages"], repair)
            messages = (
                history.without_files(messages, refused, is_history_untried(run)) if refused else messages
            )
            for text in repair.unfinished_texts(author):
                messages.append(Message("assistant", [text], author_name=author).to_dict())
            state = {
                name: value for name, value in memory["state"].items() if name not in memory["pause_keys"]
            }
            memories[key] = {**memory, "messages": messages, "state": state, "busy": False}
    if not memories and (given := await history.given(run)):
        memories[""] = {**_blank(run.agent), "messages": given}
    return memories


class _Appending(InMemoryHistoryProvider):
    """Its base hashes the whole history to skip repeats, which only an executor or middleware can send."""

    async def save_messages(
        self, session_id: str | None, messages: Sequence[Message], *, state: Any = None, **options: Any
    ) -> None:
        state["messages"] = [*state.get("messages", []), *messages]


def _loads_history(provider: ContextProvider) -> bool:
    return isinstance(provider, HistoryProvider) and provider.load_messages


class Memory:
    """One `agent.run`. The framework saves history only at its end, so each step is noted on the way."""

    def __init__(
        self, document: Records, progress: Progress, agent: SupportsAgentRun, author: str, key: str = ""
    ) -> None:
        """`key` is the place of an agent in a workflow, and empty for the served agent."""
        self._document, self._key, self.author = document, key, author
        self.progress = progress
        self._run = run = document.run
        middleware = getattr(agent, "middleware", None) or []
        providers: list[ContextProvider] = getattr(agent, "context_providers", [])
        own = next(filter(_loads_history, providers), InMemoryHistoryProvider())
        flags = ("store_inputs", "store_outputs", "store_context_messages", "store_context_from")
        self._history = (InMemoryHistoryProvider if key or middleware else _Appending)(
            own.source_id,
            skip_excluded=getattr(own, "skip_excluded", False),
            **{name: getattr(own, name) for name in flags},
        )
        others = [provider for provider in providers if not _loads_history(provider)]
        others.insert(providers.index(own) if own in providers else 0, self._history)
        # The ledger is the only store, so it takes the place of any other that history is loaded from.
        self.providers = others
        client = getattr(agent, "client", None)
        # Claude refuses thinking that it did under other tools, and each run may bring its own.
        self._binds_reasoning = hasattr(client, "anthropic_client")
        self.screens_input = isinstance(agent, AgentMiddlewareLayer) and bool(
            middleware or getattr(client, "chat_middleware", None)
        )
        # A user's messages, until the agent's middleware has let them through to the model.
        self._unscreened: list[Message] | None = None
        self._pause_keys = PAUSE_KEYS | {
            member.source_id for member in middleware if hasattr(member, "source_id")
        }
        private = self._pause_keys | {provider.source_id for provider in others}
        # Whatever is under this key goes into the prompt.
        private.add(MESSAGE_INJECTION_PENDING_MESSAGES_STATE_KEY)
        self.public = None if key else PublicState(run, private)
        # Whether nothing but the framework's own code comes between the last reply and `end`.
        self.ends_at_once = not middleware and len(others) == 1 and type(agent) is Agent

    def begin(self, inputs: list[Message], memories: dict[str, Json], missed: list[Message]) -> list[Message]:
        """Gives the inputs to run the agent on. One that runs again gets the session that it had at first."""
        entry = memories.get(self._key) or _blank(self.author)
        count = self.progress.value.get("earlier")
        earlier, noted = entry["messages"][:count], [] if count is None else entry["messages"][count:]
        inputs = history.without_repeats(inputs, earlier) if self._key else inputs
        if not noted:
            if self.screens_input and not self._run.answers and all(each.role == "user" for each in inputs):
                self._unscreened = inputs
            else:
                earlier += [message.to_dict() for message in missed]
                noted = [message.to_dict() for message in inputs]
        client_tools = json_text(self._run.input.tools) if self._binds_reasoning else "[]"
        with self._document.together():
            if client_tools != entry.get("client_tools", "[]"):
                earlier, noted = history.without_reasoning(earlier), history.without_reasoning(noted)
                entry = {**entry, "client_tools": client_tools}
                replies = self.progress.value.get("replies", [])
                self.progress.update(
                    replies=[
                        {**each, "messages": history.without_reasoning(each["messages"])} for each in replies
                    ]
                )
            self._document.update(agents={**memories, self._key: entry})
            pause_keys = sorted(self._pause_keys)
            self._write(author=self.author, messages=earlier + noted, busy=True, pause_keys=pause_keys)
            self.progress.update(earlier=len(earlier))
        self._parsed = history.ParsedMessages(
            self._entry["messages"][: len(earlier)], self._document.memo, self._key
        )
        self.session = AgentSession.from_dict(
            {
                "session_id": self._run.session_id,
                "service_session_id": entry.get("service"),
                "state": deepcopy(entry["state"]),
            }
        )
        self.session.state.setdefault(self._history.source_id, {})["messages"] = list(self._parsed.messages)
        if self.public:
            self.session.state.update(self.public.values())
        return inputs

    @property
    def is_screening(self) -> bool:
        return self._unscreened is not None

    def revise_inputs(self, messages: Sequence[Message]) -> None:
        if self._unscreened is not None:
            self._unscreened = list(messages)

    def accept_inputs(self) -> None:
        if self._unscreened is not None:
            self.note([message.to_dict() for message in self._unscreened])
            self._unscreened = None

    def note_results(self, prompt: Sequence[Message]) -> None:
        noted = self._entry["messages"]
        self._write(messages=noted + history.results_in(prompt, noted))

    def note(self, messages: list[Json]) -> None:
        self._write(messages=self._entry["messages"] + messages)

    def end(self, response: AgentResponse[Any], keeps_service: bool) -> None:
        paused = bool(response.user_input_requests)
        private = AgentSession()
        private.state = dict(self.session.state)
        if self.public:
            self.public.store(private.state)
            private.state = self.public.private(private.state)
        held = private.state[self._history.source_id] = dict(private.state.get(self._history.source_id, {}))
        messages = self._parsed.stored(held.pop("messages", []))
        # An agent that saves history at each model call misses the results that no call follows.
        messages += [] if paused else history.results_in(response.messages, messages)
        service = self.session.service_session_id if keeps_service else None
        try:
            self._write(messages=messages, state=private.to_dict()["state"], service=service, busy=paused)
        except TypeError as error:
            raise AgentError(f"The session cannot be stored: {error}. See register_state_type") from None

    @property
    def _entry(self) -> Json:
        entry: Json = self._document.value["agents"][self._key]
        return entry

    def _write(self, **members: Any) -> None:
        self._document.update(
            agents={**self._document.value["agents"], self._key: {**self._entry, **members}}
        )
