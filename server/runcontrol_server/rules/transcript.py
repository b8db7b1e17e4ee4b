"""Folds a run's events into its messages, and keeps track of what is still open."""

from collections.abc import Callable
from dataclasses import dataclass, field

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.reports import CUT_OFF, DECLINED, DECLINED_INSIDE, NOT_BEGUN
from runcontrol_server.stored.v1 import stored_pb2 as stored


def has_message(accepted: pb.RunAccepted) -> bool:
    return bool(accepted.text or accepted.files or accepted.data_json or accepted.message_id)


def closed(call_id: str, outcome: "pb.ToolOutcome.ValueType", why: str) -> pb.ToolResult:
    """The result of a call that gave none of its own. Models read it."""
    return pb.ToolResult(tool_call_id=call_id, outcome=outcome, result_json=jsontext.dumps({"error": why}))


def abandoned(call_id: str, begun: bool, declined: bool) -> pb.ToolResult:
    if begun:
        return closed(call_id, pb.TOOL_OUTCOME_UNKNOWN, DECLINED_INSIDE if declined else CUT_OFF)
    return closed(call_id, pb.TOOL_OUTCOME_NOT_RUN, DECLINED if declined else NOT_BEGUN)


def declined_messages(number: int, run_id: str, calls: list[stored.WaitingCall]) -> list[pb.Message]:
    """The results of the calls that were waiting when run `number` had its interrupts declined."""
    return [
        pb.Message(
            message_id=f"d{number}.{index}",
            run_id=run_id,
            role=pb.ROLE_TOOL,
            author=waiting.call.author,
            tool_result=abandoned(waiting.call.tool_call_id, waiting.paused, declined=True),
        )
        for index, waiting in enumerate(calls)
    ]


def add_effect(effects: "stored.Effects | pb.Rewound", effect: pb.Effect, size: int) -> int:
    """Adds to a list of `size` bytes if it has room, without large arguments. Gives the new size."""
    if size > limits.PAGE // 2:
        effects.truncated = True
        return size
    effects.effects.append(effect)
    if effect.ByteSize() > 32 * limits.KIB:
        effects.effects[-1].call.args_json = ""
        effects.truncated = True
    return size + effects.effects[-1].ByteSize()


@dataclass(slots=True)
class OpenCall:
    call: pb.ToolCall
    # False for a call that was inherited, and has not been admitted in this run.
    started: bool
    # It began in an earlier run, which has reported its effect.
    paused: bool = False
    # It began in an earlier attempt, and may begin again.
    repeatable: bool = False

    @property
    def is_effect(self) -> bool:
        return self.started and self.call.safety != pb.TOOL_SAFETY_READ_ONLY


# Takes a message that can no longer change, after its position in the run.
Keep = Callable[[int, pb.Message], None]


@dataclass(slots=True)
class _Unsettled:
    position: int
    message: pb.Message
    pieces: list[str] = field(default_factory=list)


class Transcript:
    """It holds only the messages that can still change, so its size does not follow the run's."""

    def __init__(self, record: stored.RunRecord, keep: Keep) -> None:
        self.open_calls: dict[str, OpenCall] = {}
        self._record = record
        self._run_id = record.run.run_id
        self._keep = keep
        # Withdrawn messages count too, so positions can have gaps.
        self._count = 0
        self._streaming: dict[str, _Unsettled] = {}
        # The latest message, if it is the assistant's and has ended. Tool calls can still join it.
        self._last: _Unsettled | None = None
        # In a live call, the user's message. It can grow until the run ends.
        self._heard: _Unsettled | None = None
        self._effects = stored.Effects()
        self._effects_size = 0

    @property
    def open_messages(self) -> list[str]:
        return list(self._streaming)

    @property
    def message_count(self) -> int:
        return self._count - bool(self._heard)

    def text(self, message_id: str, author: str, reasoning: bool, text: str) -> bool:
        """Tells whether this is the message's first text."""
        if entry := self._streaming.get(message_id):
            entry.pieces.append(text)
            return False
        role = pb.ROLE_REASONING if reasoning else pb.ROLE_ASSISTANT
        entry = self._streaming[message_id] = self._add(message_id, role, author)
        entry.pieces.append(text)
        return True

    def apply(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "text_delta":
                delta = event.text_delta
                self.text(delta.message_id, delta.author, delta.reasoning, delta.text)
            case "message_ended":
                self._end_message(event.message_ended)
            case "tool_call":
                self._call(event.tool_call)
            case "tool_result":
                self._result(event.tool_result)
            case "run_accepted":
                self.begin(event.run_accepted)
            case "run_continued":
                self._lose_process()
            case "heard" if self._heard:
                self._heard.pieces.append(event.heard.text)
            case "run_ended":
                self.settle()

    def begin(self, accepted: pb.RunAccepted) -> None:
        record = self._record
        if accepted.proceed:
            return
        if accepted.resume or record.keeps_waiting:
            self.open_calls = {
                waiting.call.tool_call_id: OpenCall(waiting.call, False, waiting.paused)
                for waiting in record.inherited_calls
            }
            return
        declined = declined_messages(
            record.previous, record.run.previous_run_id, list(record.inherited_calls)
        )
        for position, message in enumerate(declined):
            self._keep(position, message)
        self._count = len(declined)
        if not has_message(accepted):
            return
        entry = self._add(accepted.message_id, pb.ROLE_USER, "")
        entry.message.text = accepted.text
        entry.message.data_json = accepted.data_json
        entry.message.files.extend(accepted.files)
        if accepted.live:
            self._heard = entry
        else:
            self._keep(entry.position, entry.message)

    def settle(self) -> None:
        """The run has ended."""
        self.settle_last()
        if entry := self._heard_so_far():
            self._keep(entry.position, entry.message)
        self._heard = None

    def _heard_so_far(self) -> _Unsettled | None:
        if entry := self._heard:
            entry.message.text += "".join(entry.pieces)
            entry.pieces.clear()
        return entry if entry and (entry.message.text or entry.message.data_json) else None

    def settle_last(self) -> None:
        if last := self._last:
            self._last = None
            self._keep(last.position, last.message)

    def unsettled(self) -> list[tuple[int, pb.Message]]:
        """The messages that `keep` has not had yet, as they stand, after their positions."""
        for entry in self._streaming.values():
            entry.message.text = "".join(entry.pieces)
        entries = self._heard_so_far(), *self._streaming.values(), self._last
        return [(entry.position, entry.message) for entry in entries if entry]

    @property
    def is_hearing(self) -> bool:
        """Whether a message can still appear before those that there are."""
        return self._heard is not None

    def add_effect(self, effect: pb.Effect) -> None:
        effect.run_id = self._run_id
        self._effects_size = add_effect(self._effects, effect, self._effects_size)

    def effects(self) -> stored.Effects:
        """Calls that are still running count too."""
        effects = stored.Effects()
        effects.CopyFrom(self._effects)
        size = self._effects_size
        for open_call in self.open_calls.values():
            if open_call.is_effect:
                effect = pb.Effect(run_id=self._run_id, call=open_call.call, outcome=pb.TOOL_OUTCOME_UNKNOWN)
                size = add_effect(effects, effect, size)
        return effects

    def _add(self, message_id: str, role: "pb.Role.ValueType", author: str) -> _Unsettled:
        self.settle_last()
        self._count += 1
        message = pb.Message(message_id=message_id, run_id=self._run_id, role=role, author=author)
        return _Unsettled(self._count - 1, message)

    def next_id(self) -> str:
        return f"t{self._record.number}.{self._count}"

    def _end_message(self, ended: pb.MessageEnded) -> None:
        entry = self._streaming.pop(ended.message_id)
        if ended.withdrawn:
            return
        message = entry.message
        message.text = ended.text if ended.HasField("text") else "".join(entry.pieces)
        message.incomplete, message.restarted = ended.incomplete, ended.restarted
        if entry.position == self._count - 1 and message.role == pb.ROLE_ASSISTANT:
            self._last = _Unsettled(entry.position, message)
        else:
            self._keep(entry.position, message)

    def _lose_process(self) -> None:
        self.settle_last()
        for call in self.open_calls.values():
            call.repeatable = call.started

    def _call(self, call: pb.ToolCall) -> None:
        kept = pb.ToolCall()
        kept.CopyFrom(call)
        known = call.tool_call_id in self.open_calls
        self.open_calls[call.tool_call_id] = OpenCall(kept, True)
        if known:
            return
        last = self._last
        if not (
            last
            and last.message.author == call.author
            and last.message.ByteSize() + call.ByteSize() < limits.PAGE
        ):
            last = self._last = self._add(self.next_id(), pb.ROLE_ASSISTANT, call.author)
        last.message.tool_calls.append(call)

    def _result(self, result: pb.ToolResult) -> None:
        call = self.open_calls.pop(result.tool_call_id)
        entry = self._add(self.next_id(), pb.ROLE_TOOL, call.call.author)
        entry.message.tool_result.CopyFrom(result)
        self._keep(entry.position, entry.message)
        if call.is_effect and result.outcome != pb.TOOL_OUTCOME_NOT_RUN:
            self.add_effect(pb.Effect(call=call.call, outcome=result.outcome))
