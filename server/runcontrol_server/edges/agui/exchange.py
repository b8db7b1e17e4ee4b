"""One request: the runs that it asks for, as one AG-UI run.

A request answers what the thread waits for, then runs each new user message. With none, it may
proceed with an unfinished turn. With nothing to run, it is told how the thread stands.
"""

import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from itertools import takewhile
from uuid import uuid4

from ag_ui import core as ag

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import jsontext
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.contract.reports import CLIENT_TOOL
from runcontrol_server.edges.agui import events, forwarded, history, request, state
from runcontrol_server.edges.agui.events import Translator, warning
from runcontrol_server.edges.agui.thread import Thread, is_being_rewound
from runcontrol_server.edges.agui.transcript import ClientTranscript, Comparison
from runcontrol_server.rules import admission, resume

# Takes the events that are ready. None at all is a heartbeat.
Send = Callable[[list[ag.Event]], Awaitable[None]]


def _resume_id(entries: list[pb.ResumeEntry]) -> str:
    """An interrupt is answered once, so its id finds the run again whatever `runId` a repeat has."""
    ids = jsontext.dumps([entry.interrupt_id for entry in entries])
    return f"resume-{hashlib.sha256(ids.encode()).hexdigest()[:24]}"


class Exchange:
    def __init__(
        self,
        thread: Thread,
        agent: api.Agent,
        input: ag.RunAgentInput,
        props: forwarded.Forwarded,
        send: Send,
    ) -> None:
        self._thread = thread
        self._agent = agent
        self._input = input
        self._send = send
        self._transcript = ClientTranscript(thread, input)
        self._state = state.SharedState()
        self._comparison = Comparison()
        self._state_json: str | None = None
        self._props = props
        self._settings_warnings = [warning("SETTING_IGNORED", message) for message in props.warnings]
        # Events that are held back until the next run is accepted.
        self._opening: list[ag.Event] = []
        self._runs: list[pb.Run] = []
        self._needs_snapshot = False
        self._withdrawn_reasoning: list[str] = []
        self._why_no_history = "The session was made without them"

    async def run(self) -> None:
        """Raises `Refused`, before or after it has sent events."""
        thread, input = self._thread, self._input
        proceeds = forwarded.wants_to_proceed(input)
        await self._compare()
        if not (thread.exists or proceeds or input.resume) and self._comparison.unsent:
            await self._create_with_history()
        if (
            thread.session.active_run_id not in ("", input.run_id)
            and (proceeds or self._transcript.ends_with_user)
            and not self._steers
            and not (self._comparison.replaced or (input.resume and not self._comparison.unsent))
            and await thread.wait_if_stopping()
        ):
            await self._compare()
        comparison = self._comparison
        if run_id := await self._earlier_run(proceeds):
            await self._replay(run_id, thread.watch(run_id))
            return
        if proceeds or (comparison.retries and self._agent.can_continue and not input.resume):
            await self._proceed()
        elif not comparison.replaced and await self._answer():
            return
        while comparison.unsent and (not self._runs or _lets_next_run(self._runs[-1])):
            await self._run_next_message()
        if self._runs:
            await self._finish()
        elif run_id := input.run_id if comparison.repeated == input.run_id else thread.session.active_run_id:
            await self._replay(run_id, thread.watch(run_id))
        else:
            await self._send(
                [events.started(input, ""), *self._settings_warnings, *await self._closing_events()]
            )

    async def _compare(self) -> None:
        await self._thread.load()
        if self._thread.exists:
            admission.check_session(self._thread.session, api.StartRunRequest(agent=self._agent.name))
        comparison = self._comparison = await self._transcript.compare()
        if self._steers:
            # The client's earlier steering messages are not in the conversation until the step has finished.
            queued = self._thread.session.queued_run_ids
            waiting = {(await self._thread.accepted(run_id)).message_id for run_id in queued}
            comparison.unsent = [message for message in comparison.unsent if message.id not in waiting]

    async def _create_with_history(self) -> None:
        """A history that cannot be taken does not fail the request, since the client would send it again."""
        if not (earlier := self._transcript.earlier):
            return
        try:
            await self._thread.create(await history.creation(self._agent.name, earlier))
        except Refused as error:
            if error.reason in ("INVALID_FIELD", "PERMISSION_DENIED", "BLOB_NOT_FOUND"):
                self._why_no_history = error.message
                return
            # A copy of the request may have got there first.
            if error.reason != "SESSION_EXISTS":
                raise
        self._transcript.hand_over_earlier()
        await self._compare()
        if not self._thread.session.active_run_id:
            # The client has missed no run, though its calls and results now have the ledger's message ids.
            self._comparison.missed = set()
        if not all(request.is_readable(part) for message in earlier for part in request.media_of(message)):
            self._opening.append(_part_skipped())

    @property
    def _steers(self) -> bool:
        """Whether the request's next message is to steer. Open interrupts still need their answers."""
        is_first = not (self._runs or self._comparison.replaced)
        return self._props.steers and is_first and bool(self._thread.session.active_run_id)

    async def _earlier_run(self, proceeds: bool) -> str:
        """The run of an earlier copy of a request that proceeds, retries or steers, if this is a repeat."""
        comparison, session, run_id = self._comparison, self._thread.session, self._input.run_id
        if comparison.unsent or self._input.resume:
            return ""
        if (proceeds or comparison.repeated) and run_id == session.head_run_id:
            head = await self._thread.run(run_id)
            if head and head.proceeds:
                return run_id
        is_retry_of_itself = comparison.retries and comparison.repeated == run_id and not proceeds
        return run_id if is_retry_of_itself or (self._steers and run_id in session.queued_run_ids) else ""

    async def _proceed(self) -> None:
        thread, input = self._thread, self._input
        if self._comparison.unsent or input.resume or forwarded.wants_regeneration(input):
            problem = "cannot come with a new or edited message, resume or regenerate"
            raise invalid("forwardedProps.runcontrol.proceed", problem)
        self._comparison.correction = self._transcript.entries(await thread.conversation(), proceeding=True)
        await self._start(
            api.StartRunRequest(
                run_id=uuid4().hex if await thread.run(input.run_id) else input.run_id,
                input=pb.Input(proceed=True, settings_json=self._props.settings_json),
                expected_head_run_id=thread.session.head_run_id,
            )
        )

    async def _answer(self) -> bool:
        """Runs the request's resume and front-end results, if any. True if it was a repeat, now replayed."""
        thread, unsent = self._thread, self._comparison.unsent
        entries = request.resume_entries(self._input)
        answers = request.tool_answers(self._input.messages, thread.pending_calls)
        results = [
            request.resolved(call.id, request.tool_payload(answers[call.id]))
            if call.id in answers
            else request.cancelled(call.id)
            for call in thread.pending_calls
            if call.id in answers or unsent
        ]
        if entries:
            earlier = await thread.run(_resume_id(entries))
            try:
                if earlier is None:
                    named = {entry.interrupt_id for entry in entries}
                    await self._resume(
                        entries, [result for result in results if result.interrupt_id not in named]
                    )
                    return False
                if earlier.rewound or unsent or answers:
                    raise resume.not_open(entries[0].interrupt_id, once_open=True)
                await self._resume_again(earlier, entries)
                return True
            except Refused as error:
                if error.reason == "RUN_ID_REUSED":
                    raise resume.not_open(entries[0].interrupt_id, once_open=True) from None
                # A client that missed the end of a resume must send it again with whatever comes next.
                if error.reason != "INTERRUPT_ALREADY_ANSWERED" or not (unsent or answers):
                    raise
        if results:
            await self._resume(results, [])
        return False

    async def _resume(self, entries: list[pb.ResumeEntry], results: list[pb.ResumeEntry]) -> None:
        settings_json = await self._unless_inherited(
            self._props.settings_json, self._thread.session.head_run_id
        )
        input = pb.Input(resume=[*entries, *results], settings_json=settings_json)
        await self._start(api.StartRunRequest(run_id=_resume_id(entries), input=input))

    async def _unless_inherited(self, settings_json: str, resumed_run_id: str) -> str:
        """A resume leaves out settings that it would inherit anyway.

        RunAccepted does not say whether they were given, and a repeat has to rebuild the very same input.
        """
        if settings_json and resumed_run_id:
            inherited = (await self._thread.accepted(resumed_run_id)).settings_json
            return "" if settings_json == inherited else settings_json
        return settings_json

    async def _resume_again(self, earlier: pb.Run, entries: list[pb.ResumeEntry]) -> None:
        """Joins the run if the answers are the same. The rest of its input depended on when it was sent."""
        run_id = earlier.run_id
        accepted, named = await self._thread.accepted(run_id), {entry.interrupt_id for entry in entries}
        input = pb.Input(
            resume=[*entries, *(entry for entry in accepted.resume if entry.interrupt_id not in named)],
            state_json=accepted.state_json,
            settings_json=await self._unless_inherited(accepted.settings_json, earlier.previous_run_id),
            tools=accepted.tools,
        )
        await self._replay(run_id, self._thread.start(api.StartRunRequest(run_id=run_id, input=input)))

    async def _run_next_message(self) -> None:
        """Runs the first unsent message."""
        thread, message, run_id = self._thread, self._comparison.unsent[0], self._input.run_id
        input = pb.Input(
            message_id=message.id,
            text=request.text_of(message),
            files=await thread.files(message),
            settings_json=self._props.settings_json,
        )
        if not all(map(request.is_readable, request.media_of(message))):
            self._opening.append(_part_skipped())
        if self._runs:
            await thread.load()
        if same_id := await thread.run(run_id):
            # A late copy of a request must not undo the edit or rewind that came after it.
            if same_id.rewound and not forwarded.wants_regeneration(self._input):
                accepted = await thread.accepted(run_id)
                if (accepted.message_id, accepted.text) == (input.message_id, input.text):
                    raise Refused("RUN_ALREADY_REWOUND", f"The run {run_id!r} has been rewound since")
            run_id = uuid4().hex
        asked = api.StartRunRequest(
            run_id=run_id, input=input, replace_run_id="" if self._runs else self._comparison.replaced
        )
        if self._steers:
            asked.on_busy = api.ON_BUSY_STEER
        else:
            # The transcript was compared with this conversation, and no other.
            asked.expected_head_run_id = self._runs[-1].run_id if self._runs else thread.session.head_run_id
        starting = self._start(asked)
        # The message's files must not stay in memory for as long as the run lasts.
        del input, asked
        await starting
        self._comparison.unsent.pop(0)

    async def _start(self, asked: api.StartRunRequest) -> None:
        if self._state_json is None:
            self._state_json = await self._prepare()
        asked.agent, asked.streaming = self._agent.name, self._props.streaming
        asked.on_crash, asked.keep_effects = self._props.on_crash, self._props.keep_effects
        asked.input.state_json = "" if self._runs else self._state_json
        if self._agent.client_tools:
            asked.input.tools.extend(map(request.client_tool, self._input.tools or []))
        if not self._comparison.keeps_no_copy:
            asked.labels.update(
                self._transcript.label(self._comparison.unsent[0 if asked.input.resume else 1 :])
            )
        relaying = self._relay(asked.run_id, self._thread.start(asked), bool(asked.replace_run_id))
        del asked
        await relaying

    async def _prepare(self) -> str:
        """Brings the client up to date for the first run, and gives that run's `state_json`."""
        thread, comparison, opening = self._thread, self._comparison, self._opening
        if comparison.correction is not None:
            opening += await self._transcript.restate(comparison.correction, comparison.unsent)
        values, warnings = await state.for_run(thread, self._input, comparison)
        if not comparison.replaced:
            opening.append(self._state.snapshot(thread.state | values))
        opening += [warning("STATE_IGNORED", message) for message in warnings]
        opening += self._settings_warnings
        if self._input.tools and not self._agent.client_tools:
            opening.append(warning("TOOLS_IGNORED", "This agent does not take front-end tools"))
        if thread.is_new and self._transcript.has_foreign_turns:
            problem = f"The agent does not see the earlier messages. {self._why_no_history}"
            opening.append(warning("HISTORY_IGNORED", problem))
        return jsontext.join(values) if values else ""

    async def _relay(
        self, run_id: str, responses: AsyncGenerator[bytes, None], rewinds: bool = False
    ) -> None:
        thread, opening, steers = self._thread, self._opening, self._steers
        awaiting_approval = {
            interrupt.tool_call.tool_call_id
            for interrupt in thread.session.open_interrupts
            if interrupt.reason != CLIENT_TOOL
        }
        translator = Translator(
            run_id, self._state, self._transcript.calls() | dict.fromkeys(awaiting_approval, True)
        )
        start = [] if self._runs else [events.started(self._input, run_id)]
        known = last = thread.session.last_sequence
        async with aclosing(responses):
            async for response in responses:
                batch = api.WatchResponse.FromString(response).events
                if rewinds and batch and batch[0].run_accepted.queued:
                    await self._send([*start, *opening])
                    del start[:], opening[:]
                    await self._relay_undoing(batch[0].sequence, run_id)
                if (rewinds or steers) and any(event.HasField("run_started") for event in batch):
                    await thread.load()
                    if steers and not self._comparison.keeps_no_copy:
                        # The client has not seen how the run before it ended, nor which call ids that used.
                        opening += await self._restate_before(run_id, self._comparison.unsent[1:])
                        self._needs_snapshot = True
                    opening.append(self._state.snapshot(thread.state))
                await self._send([*start, *opening, *translator.translate(batch)])
                del start[:], opening[:]
                if batch and batch[0].HasField("run_accepted"):
                    accepted_id = batch[0].run_accepted.message_id
                    await self._transcript.let_go_of_files(accepted_id, self._comparison.unsent)
                last = batch[-1].sequence if batch else last
        # The closing snapshot must not show the turn. A run that had ended before is only being replayed.
        if is_being_rewound(translator.ended) and last > known:
            await self._relay_undoing(last)
        self._runs.append(translator.ended)
        self._needs_snapshot |= translator.needs_snapshot
        self._withdrawn_reasoning += translator.withdrawn_reasoning

    async def _relay_undoing(self, after: int, for_run_id: str = "") -> None:
        async with aclosing(self._thread.undoing(after, for_run_id)) as changes:
            async for effects in changes:
                await self._send([events.undo_changed(effect) for effect in effects])

    async def _restate_before(self, run_id: str, unsent: list[ag.UserMessage]) -> list[ag.Event]:
        """Snapshots of the conversation up to the run's user message, without what the run has added."""
        entries = self._transcript.entries(await self._thread.conversation())
        before = takewhile(
            lambda entry: entry.source.run_id != run_id or entry.message.role == "user", entries
        )
        return await self._transcript.restate(list(before), unsent)

    async def _replay(self, run_id: str, responses: AsyncGenerator[bytes, None]) -> None:
        """Takes the client back to the run's start, since it may hold a part of the run, and streams it."""
        thread = self._thread
        self._opening += await self._restate_before(run_id, [])
        self._opening.append(self._state.snapshot(thread.state))
        # Any open interrupts were raised after this run began, so they must not hide its tool calls.
        del thread.session.open_interrupts[:]
        await self._relay(run_id, responses)
        await thread.load()
        await self._send(await self._closing_events())

    async def _finish(self) -> None:
        run = self._runs[-1]
        if self._needs_snapshot or run.stop.rewind or len(self._runs) > 1 or self._comparison.unsent:
            await self._thread.load()
            await self._send(await self._closing_events())
        else:
            await self._send([events.finished(self._input, self._runs, run.interrupts)])

    async def _closing_events(self) -> list[ag.Event]:
        """Snapshots of the thread as it is now, and the event that ends the stream."""
        transcript, thread = self._transcript, self._thread
        entries = transcript.entries(await thread.conversation())
        closing = transcript.make_removable(self._withdrawn_reasoning)
        closing += await transcript.restate(entries, self._comparison.unsent, afresh=self._needs_snapshot)
        if thread.exists:
            closing.append(self._state.snapshot(thread.state))
        if self._comparison.unsent:
            closing.append(warning("MESSAGE_NOT_RUN", "The run before it did not complete. Send it again"))
        return [*closing, events.finished(self._input, self._runs, thread.session.open_interrupts)]


def _part_skipped() -> ag.Event:
    return warning("PART_SKIPPED", "Files at a URL or a model provider are not read")


def _lets_next_run(run: pb.Run) -> bool:
    """Whether the request's next message may follow this run."""
    return run.status == pb.RUN_STATUS_COMPLETED or run.stop.cause == pb.STOP_CAUSE_DECLINED
