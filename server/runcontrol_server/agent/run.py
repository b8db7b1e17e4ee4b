"""The run, as its agent sees it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn
from uuid import uuid4

from runcontrol.signals import AbortSignal
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.agent.earlier import EarlierCalls, conversation, whole_result
from runcontrol_server.agent.files import Artifacts, put_record, read_blob
from runcontrol_server.agent.host import Host
from runcontrol_server.agent.interrupts import Raised, answer_of, approval_schema
from runcontrol_server.agent.marks import Safety, safety_of
from runcontrol_server.agent.memory.store import Memory
from runcontrol_server.agent.scope import RunStopped, scopes
from runcontrol_server.agent.secrets import Secrets
from runcontrol_server.agent.speech import FreshSpeech, HeldSpeech, Speech
from runcontrol_server.agent.state import State
from runcontrol_server.agent.steps import Step, Steps
from runcontrol_server.agent.tools import ToolUse, send_result
from runcontrol_server.agent.undo import add_undo
from runcontrol_server.agent.usage import ModelCall
from runcontrol_server.agent.values import (
    AgentError,
    Blob,
    File,
    Input,
    LimitExceeded,
    Message,
    Outcome,
    PastRun,
    ToolFailed,
    ToolResult,
    within,
)
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.reports import (
    CLIENT_TOOL,
    AddUndo,
    BoundToWorker,
    DeferredWrite,
    Emit,
    Seal,
    Spent,
    Start,
    Stay,
)
from runcontrol_server.contract.unicode import encodable, printable
from runcontrol_server.stored.v1 import stored_pb2 as stored

if TYPE_CHECKING:
    from runcontrol_server.agent.live import LiveFunction

# A function that `on_rewind` would take, with its arguments as keywords.
Undo = partial[Any] | None

_SAFETIES = {
    None: pb.TOOL_SAFETY_UNSPECIFIED,
    "read_only": pb.TOOL_SAFETY_READ_ONLY,
    "safe_to_repeat": pb.TOOL_SAFETY_SAFE_TO_REPEAT,
}


def _attempts(past: Sequence[PastRun], record: stored.RunRecord) -> Sequence[PastRun]:
    first = record.depth - 1
    if record.run.proceeds:
        first -= 1
        while past[first].proceeds:
            first -= 1
    return past[first:]


class Run:
    """Methods that are not coroutines may be called from any thread."""

    def __init__(
        self,
        host: Host,
        steps: Steps,
        start: Start,
        record: stored.RunRecord,
        input: Input,
        past: Sequence[PastRun],
        signal: AbortSignal,
    ) -> None:
        self.session_id = record.run.session_id
        self.run_id = record.run.run_id
        self.agent = record.run.agent
        self.user_id = record.run.user_id
        # Empty without authentication. Session and user ids are unique only within it.
        self.tenant = start.tenant
        self.labels = dict(record.run.labels)
        # One for each interrupt of the previous run, in their order. Empty unless this run is a resume.
        self.answers = [answer for each in start.answers if (answer := answer_of(*each))]
        # For a run that came by the framework's own API: what its edge tells the adapter. Such a run may
        # resume without answering every interrupt, and its adapter then raises the others again.
        self.native_json = record.native_json
        self.resumes = bool(start.answers)
        # The conversation's earlier runs, oldest first. Rewound runs are not among them.
        self.past = past
        # The earlier attempts at this run's `input` and `answers`, which are the last of `past`. It is empty
        # unless the run goes on after a hand-over or a crash, or was started with `proceed`.
        self.attempts = _attempts(past, record)
        self.input = replace(input, untrusted=(self.attempts[0] if self.attempts else record).untrusted)
        self.signal = signal
        # False if the caller gets whole messages. An adapter then calls the model without streaming.
        self.streams_tokens = record.streaming != api.STREAMING_MESSAGES
        self.state = State(host, start.state)
        self.artifacts = Artifacts(host, start.artifacts)
        self.secrets = Secrets(host, start.secrets)
        self._host = host
        self._steps = steps
        self._scope = steps.scope
        self._earlier = EarlierCalls()
        self._opening = [Message.of(data) for data in start.opening]
        speech = Speech(host, record.number, record.run.continuations)
        self._speech: Speech | HeldSpeech | FreshSpeech = (
            speech if self.streams_tokens else HeldSpeech(speech)
        )
        self._raised = Raised()
        self._output = ""
        # In an exchange of a live call, the bytes of the user's message so far.
        self._heard: int | None = None
        self._records: list[bytes] = []
        self._lasting_effects: set[str] = set()
        self._on_complete: list[tuple[pb.ToolCall, Callable[[], Awaitable[object]], Undo]] = []

    @cached_property
    def memory(self) -> Memory:
        """Long-term memory, which the tenant's sessions share."""
        return Memory(self._host)

    # The conversation so far

    @cached_property
    def history(self) -> list[Message]:
        """The conversation before `input`. Every call in it has a result, unless `answers` holds the call."""
        before = self.past[: len(self.past) - len(self.attempts)]
        opening = self.attempts[0].opening if self.attempts else self._opening
        return conversation(before) + opening

    async def result_of(self, past: PastRun, call_id: str) -> ToolResult | None:
        """The ledger's result for a call that `past` made, with a large value read back in.

        A call that waited for an answer, or that a later run proceeded with, gets its result in that run.
        None means that the ledger never saw the call, or that this run is to give the result.
        """
        messages = list(past.messages)
        for later in map(self.past.__getitem__, range(past.index + 1, len(self.past))):
            if not (past.status == "input_required" or later.proceeds):
                break
            past = later
            messages += past.messages
        else:
            messages += self._opening if past.status == "input_required" else []
        found = [
            result for message in messages if (result := message.tool_result) and result.call_id == call_id
        ]
        return await whole_result(self._host, found[-1]) if found else None

    async def input_of(self, past: PastRun) -> Input | None:
        """The user message that `past` began with, with its files read back in. A resume has none."""
        for message in past.lend_messages():
            if message.role == "user":
                files = [
                    File(blob.name, blob.media_type, await self.read_blob(blob), blob)
                    for blob in message.files
                ]
                return Input(message.text, files, message.data, [], untrusted=past.untrusted)
        return None

    async def read_blob(self, blob: Blob | str) -> bytes:
        return await read_blob(self._host, blob if isinstance(blob, str) else blob.id)

    def record(self, data: bytes) -> None:
        """Stores a private entry, in order with the run's events. Later runs find it in `past[i].records`."""
        data = bytes(data)
        put_record(self._host, data)
        self._records.append(data)

    def together(self) -> AbstractContextManager[None]:
        """What the run says and records in this block is stored whole or not at all. Keep it short."""
        return self._host.together()

    # Steps

    def step(self, *, within: Step | None = None) -> Step:
        """A model call or a graph's node: a pause lets it finish, and comes before the next one begins.

        `within` names the step that it is part of, where it does not begin in that step's context.
        """
        return Step(self._steps, within=within)

    @property
    def pausing(self) -> bool:
        """Whether the run is to stop before its next step."""
        return self._steps.pausing

    def stay(self) -> None:
        """Keeps the run from being handed over, since it needs something that it has put in `secrets`."""
        self._host.send(Stay())

    def omit_repeats(self, earlier: Iterable[Message]) -> None:
        """For code that is run again: a message that equals one of these is not sent a second time."""
        self._speech = FreshSpeech(self._speech, earlier)

    # Output

    def say(self, text: str, *, author: str = "", reasoning: bool = False, key: Hashable = None) -> None:
        """Streams text into the author's open message. `key` tells apart messages that interleave."""
        if not isinstance(text, str):
            raise TypeError(f"a run can say only a string, not {type(text).__name__}")
        author = author or self.agent
        self._speech.say(text, author, reasoning, key or author)

    def hear(self, text: str) -> None:
        """In a live call, adds to the transcript of what the caller said, even after the answer has begun."""
        if self._heard is None:
            raise AgentError("Only an exchange of a live call can hear")
        if text := printable(text):
            within(
                limits.LIVE_FRAME, self._heard + len(text.encode()), "The transcript of the caller's speech"
            )
            self._heard += len(text.encode())
            self._host.send(Emit(pb.Event(heard=pb.Heard(text=text)).SerializeToString()), len(text))

    def end_message(self, text: str | None = None, *, author: str = "", key: Hashable = None) -> None:
        """Ends the open message. `text` replaces what was streamed, or is all of it if nothing was."""
        author = author or self.agent
        self._speech.end(key or author, author, text)

    def withdraw_message(self, *, author: str = "", key: Hashable = None) -> None:
        """Discards the open message, so that it is in neither the answer nor the conversation."""
        self._speech.withdraw(key or author or self.agent)

    def emit(self, name: str, value: Any = None) -> None:
        """Sends a Custom event, such as progress."""
        data = pb.Event(custom=pb.Custom(name=name, value_json=jsontext.describe(value))).SerializeToString()
        within(limits.EVENT, len(data), "A custom event")
        self._host.send(Emit(data), len(data))

    def set_output(self, value: Any) -> None:
        """Sets the run's structured output."""
        text = jsontext.dumps(encodable(value))
        within(limits.OUTPUT, len(text.encode()), "The run's output")
        self._output = text

    def add_usage(
        self,
        input_tokens: int = 0,
        output_tokens: int = 0,
        *,
        model: str = "",
        provider: str = "",
        provider_url: str = "",
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        details: Mapping[str, float] | None = None,
        cost_usd: float | None = None,
    ) -> None:
        """Counts one model call. Input includes cache reads and writes, and output includes reasoning.

        The price follows from the model, and from the provider's name or address. `details` has any other
        counts that bear on it, under the names of genai-prices, such as "cache_write_1h_tokens".
        """
        input_tokens, output_tokens, cached, written = (
            max(int(count), 0) for count in (input_tokens, output_tokens, cached_tokens, cache_write_tokens)
        )
        if cost_usd is None:
            call = ModelCall(
                model, provider, provider_url, input_tokens, output_tokens, cached, written, details or {}
            )
            cost_usd = self._host.price(call)
        cost = None if cost_usd is None else float(cost_usd)
        self._host.send(Spent(input_tokens, output_tokens, cost, printable(model)[: limits.ID]))

    def add_unknown_usage(self, *, model: str = "") -> None:
        """Counts a finished model call that reported no usage. A run with a token or cost limit fails."""
        self._host.send(Spent(0, 0, None, printable(model)[: limits.ID], known=False), now=True)

    # Tools

    def tool(
        self,
        name: str,
        args: Any = None,
        *,
        id: str = "",
        author: str = "",
        safety: Safety | None = None,
        within: Step | None = None,
    ) -> ToolUse:
        """Ends the author's open message and prepares a call. Pass the id of an approved call to run it."""
        call = self._call(name, args, id, author, safety)
        step = Step(self._steps, call.tool_call_id, within)
        return ToolUse(self._host, step, self.state, self._earlier, call, has_id=bool(id))

    async def call(self, function: Callable[..., Any], /, **args: Any) -> Any:
        """Runs a function as a tool; a plain `def` runs in a thread. A finished call is not repeated."""
        inner = getattr(function, "func", type(function))
        name = getattr(function, "__name__", None) or inner.__name__
        use = self.tool(name, args, safety=safety_of(function, inner))
        if earlier := use.recall():
            if earlier.outcome != "succeeded":
                raise ToolFailed(name, earlier)
            return use.result
        async with use:
            on_loop = inspect.iscoroutinefunction(function)
            result = function(**args) if on_loop else await asyncio.to_thread(function, **args)
            use.result = await result if inspect.isawaitable(result) else result
        return use.result

    def tool_result(self, call_id: str, value: Any, outcome: Outcome = "succeeded") -> None:
        """Closes a call by its id, such as one that waited for an answer. A closed call is left as it is."""
        send_result(self._host, call_id, value, outcome)
        self._host.end_call(call_id)

    def _call(self, name: str, args: Any, id: str, author: str, safety: Safety | None) -> pb.ToolCall:
        self.end_message(author=author)
        call = pb.ToolCall(
            tool_call_id=id or f"call_{uuid4().hex[:24]}",
            name=name,
            args_json=jsontext.describe({} if args is None else args),
            author=author or self.agent,
            safety=_SAFETIES[safety],
        )
        within(limits.EVENT, call.ByteSize(), "A tool call")
        return call

    # Interrupts. Each notes a need; the run ends as INPUT_REQUIRED when the agent returns.

    def interrupt(
        self,
        message: str = "",
        *,
        reason: str = "input_required",
        schema: Any = None,
        call: ToolUse | None = None,
        context: Any = None,
        metadata: Any = None,
        expires: datetime | None = None,
        secret: bool = False,
    ) -> None:
        """Asks for an answer that satisfies the JSON Schema `schema`.

        `call` is the `run.tool(...)` that waits for it, started or not. `context` is any JSON value: it
        comes back in the `Answer`, and clients never see it. A `secret` answer is never stored.
        """
        interrupt = pb.Interrupt(reason=reason, message=printable(message), secret=secret)
        if call:
            interrupt.tool_call.CopyFrom(call._call)
        self._raised.add(interrupt, schema, metadata, expires, context)
        if call:
            call.step.end()

    def request_approval(
        self, call: ToolUse, *, parameters: dict[str, Any] | None = None, message: str = "", **options: Any
    ) -> None:
        """Asks to approve, deny or edit a call. Edits must satisfy the JSON Schema `parameters`.

        The server closes a call that is denied or cancelled, and will not admit it.
        """
        message = message or f"Allow {call._call.name} to run?"
        self.interrupt(message, reason="tool_call", schema=approval_schema(parameters), call=call, **options)

    def request_client_tool(self, call: ToolUse, *, context: Any = None) -> None:
        """Has the caller run one of `input.tools`. The server stores the answer as the call's result."""
        self.interrupt(reason=CLIENT_TOOL, call=call, context=context)

    # Stopping and ending

    @contextmanager
    def shield(self) -> Iterator[None]:
        """Lets the block finish although the run is being stopped, for up to 10 s."""
        self._host.shield(True)
        try:
            yield
        finally:
            self._host.shield(False)

    def check(self) -> None:
        """Raises RunStopped once the run's task has been cancelled. It gives a thread a place to stop."""
        if self._scope.cancelled:
            self._scope.stop_here()

    def finish(self) -> NoReturn:
        """Ends the run now, from any depth, as if the agent had returned."""
        self._host.finish()
        raise RunStopped

    def on_complete(
        self, name: str, action: Callable[[], Awaitable[object]], args: Any = None, *, undo: Undo = None
    ) -> None:
        """Defers an outside write until no stop can cancel the run. A rewind lists it as an effect.

        It is dropped if the run is stopped, fails or ends with interrupts.
        """
        call = self._outside_write(name, args)
        within(limits.EVENT, call.ByteSize(), "A deferred action")
        self._on_complete.append((call, action, undo))
        if self._steps.current():
            # A finished step is not taken again, so no later attempt would have the action.
            self._host.send(BoundToWorker())

    def effect(self, name: str, args: Any = None, *, undo: Undo = None) -> AbstractContextManager[None]:
        """The block makes an outside write that is no tool call. A rewind lists it, and runs `undo`."""
        return self._effect(self._outside_write(name, args), undo, outlasts_worker=True)

    def _outside_write(self, name: str, args: Any) -> pb.ToolCall:
        return pb.ToolCall(name=name, args_json=jsontext.describe(args or {}), author=self.agent)

    @contextmanager
    def _effect(self, call: pb.ToolCall, undo: Undo, outlasts_worker: bool = False) -> Iterator[None]:
        effect = pb.Effect(call=call, outcome=pb.TOOL_OUTCOME_UNKNOWN)
        if effect.ByteSize() > limits.EVENT:
            effect.call.args_json = ""
        if undo:
            effect.call.tool_call_id = f"effect_{uuid4().hex[:24]}"
            # Past the limits of undo actions the write is still made, and is listed as one that stays.
            with suppress(LimitExceeded):
                add_undo(self._host, effect.call.tool_call_id, undo.func, undo.keywords)
        elif outlasts_worker and call.name not in self._lasting_effects:
            # The server holds a list of effects in memory until the run ends, but stores an undo action at
            # once. So the first write of each kind gets one that has no function.
            self._lasting_effects.add(call.name)
            effect.call.tool_call_id = f"effect_{uuid4().hex[:24]}"
            named = pb.ToolCall(tool_call_id=effect.call.tool_call_id, name=call.name)
            self._host.ask_blocking(lambda id: AddUndo(id, stored.UndoAction(call=named).SerializeToString()))
        try:
            yield
            effect.outcome = pb.TOOL_OUTCOME_SUCCEEDED
        finally:
            self._host.send(DeferredWrite(effect.SerializeToString()))

    def on_rewind(self, function: Callable[..., object], /, **args: Any) -> None:
        """Stores how to take an effect back, and returns once that is durable.

        `function` is at the top level of a module, `args` are JSON, and a second call must do no harm.
        """
        add_undo(self._host, self._steps.current_call(), function, args)

    async def _complete(self) -> None:
        self._speech.finish()
        if not self._on_complete or self._raised.interrupts:
            return
        with suppress(RunStopped), self.shield():
            if await self._host.ask(Seal) is None:
                return
            for call, action, undo in self._on_complete:
                with self._effect(call, undo):
                    await action()


@dataclass(frozen=True)
class Agent:
    """What an adapter makes of a framework's object."""

    run: Callable[[Run], Awaitable[None]]
    framework: str
    description: str = ""
    # Whether it offers `run.input.tools` to its model.
    client_tools: bool = False
    # Whether it can check or rewrite a reply after the model has written it. Callers then get whole messages,
    # unless they or the operator ask for tokens.
    checks_replies: bool = False
    # Whether it can go on from `run.attempts`. If not, a run that loses its process fails.
    can_continue: bool = False
    # Holds a live call, if the agent can.
    live: "LiveFunction | None" = None
    # Answers a question of the framework's own API that concerns no session.
    inquire: Callable[[bytes], Awaitable[list[bytes]]] | None = None
    # Whether its model is shown the runs of `run.past` that are `given`. If not, no session begins with any.
    takes_history: bool = False


def current_run() -> Run:
    """The run that the calling code belongs to: a framework's tool, in a thread or not, included."""
    scope = scopes.current()
    if scope is None or scope.run is None:
        raise LookupError("this code is not part of a RunControl run")
    run: Run = scope.run
    return run
