"""The client's copy of the conversation: how it differs from the ledger, and how to correct it."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Final

from ag_ui import core as ag

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.edges.agui import forwarded, request
from runcontrol_server.edges.agui.messages import MessageIds, free_call_ids, render, with_files
from runcontrol_server.edges.agui.request import text_of
from runcontrol_server.edges.agui.thread import Thread

# Each run is labelled with a digest of the user's messages so far. A transcript that matches the head's
# needs no comparing with the whole conversation.
LABEL: Final = "agui.transcript"
_CUT_OFF: Final = (pb.RUN_STATUS_CANCELLED, pb.RUN_STATUS_FAILED)
_CLIENTS_OWN: Final = ("system", "developer", "activity")


@dataclass(frozen=True, slots=True)
class ConversationEntry:
    """A message of the conversation, with the ledger's message that it comes from."""

    message: ag.Message
    source: pb.Message


@dataclass
class Comparison:
    """How the client's messages differ from the ledger's."""

    # The user's messages to run, in order.
    unsent: list[ag.UserMessage] = field(default_factory=list)
    # The run that the first of them takes the place of.
    replaced: str = ""
    # The run of the transcript's last message, if that is a user's and the ledger has it.
    repeated: str = ""
    # That message's turn is the latest, and has failed with no call in doubt: the client is trying it again.
    retries: bool = False
    # The conversation that the next run continues, if the client's copy is not the same.
    correction: list[ConversationEntry] | None = None
    # The runs that the client may not have seen to their end; None if it has seen some that are rewound.
    missed: set[str] | None = field(default_factory=set)
    # The client sent only new messages to a thread that has others: it keeps no copy to correct.
    keeps_no_copy: bool = False


def _digest(users: Iterable[ag.Message]) -> str:
    texts = [text for message in users for text in (message.id, text_of(message))]
    return hashlib.sha256(f"{[len(text) for text in texts]}{''.join(texts)}".encode()).hexdigest()[:32]


def _has_call_in_doubt(messages: Sequence[pb.Message]) -> bool:
    safe = {call.tool_call_id for message in messages for call in message.tool_calls if call.safety}
    results = (message.tool_result for message in messages)
    return any(
        result.outcome == pb.TOOL_OUTCOME_UNKNOWN and result.tool_call_id not in safe for result in results
    )


def _has_large_files(message: ag.Message) -> bool:
    """Only if the ledger takes every one of its files, so that it can give the whole message back."""
    is_storable = message.role == "user" and all(map(request.is_readable, request.media_of(message)))
    return is_storable and _size_of_files(message) > limits.SMALL


def _size_of_files(message: ag.Message) -> int:
    return sum(len(part.source.value) for part in request.media_of(message))


class ClientTranscript:
    def __init__(self, thread: Thread, input: ag.RunAgentInput) -> None:
        self.held = input.messages
        self._thread = thread
        self._input = input
        self._by_id = {message.id: message for message in input.messages}
        # What the client holds that was never the ledger's: its instructions, and any earlier history.
        self._own: list[ag.Message] | None = None
        self._dialogue = [message for message in input.messages if message.role not in _CLIENTS_OWN]
        self._without_files: set[str] = set()
        # The user's messages since the agent last spoke.
        self._trailing: list[ag.UserMessage] = []
        for message in reversed(self._dialogue):
            if message.role == "user":
                self._trailing.append(message)
            elif message.role != "tool":
                break
        self._trailing.reverse()

    @property
    def ends_with_user(self) -> bool:
        return bool(self._trailing)

    def label(self, unsent: Sequence[ag.UserMessage]) -> dict[str, str]:
        """For a run after which `unsent` is still to be run."""
        later = {message.id for message in unsent}
        return {
            LABEL: _digest(
                message for message in self.held if message.role == "user" and message.id not in later
            )
        }

    async def let_go_of_files(self, accepted_id: str, unsent: Sequence[ag.UserMessage]) -> None:
        """Frees the files that the ledger has, so that a long run keeps no room from other calls."""
        if not any(map(_has_large_files, self._dialogue)):
            return
        oldest = await self._thread.first_message()
        # What comes before the ledger's first message is history from elsewhere, which only the client has.
        starts = accepted_id, oldest and oldest.message_id
        later = {message.id for message in unsent} - {accepted_id}
        for message in dropwhile(lambda message: message.id not in starts, self._dialogue):
            if message.role == "user" and message.id not in later and _has_large_files(message):
                self._thread.give_back(_size_of_files(message))
                message.content = text_of(message)
                self._without_files.add(message.id)

    async def compare(self) -> Comparison:
        head = await self._thread.run(self._thread.session.head_run_id)
        answers = request.tool_answers(self._dialogue, self._thread.pending_calls).values()
        answer_ids = {answer.id for answer in answers}
        comparison = (head and await self._continues(head, answer_ids)) or await self._differences(
            head, answer_ids
        )
        if len(comparison.unsent) > limits.AGUI_NEW_MESSAGES:
            raise invalid("messages", f"ends with over {limits.AGUI_NEW_MESSAGES} new user messages")
        if (
            head
            and head.status in _CUT_OFF
            and comparison.missed is not None
            and not comparison.keeps_no_copy
        ):
            comparison.missed.add(head.run_id)
        return comparison

    async def _continues(self, head: pb.Run, answer_ids: set[str]) -> Comparison | None:
        """The usual case, in a fixed number of reads: the client holds the conversation, and adds to it."""
        newest = await self._thread.first_message(newest_first=True)
        if newest is None or newest.restarted or forwarded.wants_regeneration(self._input):
            return None
        last = render(newest, MessageIds())[-1]
        if not self._holds(last):
            return None
        unsent: list[ag.UserMessage] = []
        for message in reversed(self._dialogue):
            if message.id == last.id:
                break
            if message.role == "user":
                unsent.append(message)
            elif message.id not in answer_ids:
                return None
        adds = unsent or answer_ids or self._input.resume
        if adds and head.labels.get(LABEL) == self.label(unsent)[LABEL]:
            return Comparison(unsent[::-1])
        return None

    async def _differences(self, head: pb.Run | None, answer_ids: set[str]) -> Comparison:
        only_users = 0 < len(self._trailing) == len(self._dialogue) and not self._input.resume
        if only_users and await self._thread.has_only_other_messages(self._by_id):
            return Comparison(list(self._trailing), keeps_no_copy=True)
        entries = self.entries(await self._thread.conversation())
        places = {entry.message.id: place for place, entry in enumerate(entries)}
        unsent = [message for message in self._trailing if message.id not in places]
        if edited := await self._edited(entries, places, head):
            place = places[edited.id]
            return Comparison([edited, *unsent], entries[place].source.run_id, correction=entries[:place])
        comparison = Comparison(unsent)
        if self._trailing and not unsent:
            turn = entries[places[self._trailing[-1].id] :]
            comparison.repeated = turn[0].source.run_id
            comparison.retries = (
                head is not None
                and (head.status, head.turn_run_id) == (pb.RUN_STATUS_FAILED, comparison.repeated)
                and not _has_call_in_doubt([entry.source for entry in turn])
            )
        expected = {*places, *answer_ids, *(message.id for message in (*unsent, *(self._own or ())))}
        missed = {entry.source.run_id for entry in entries if not self._holds(entry.message)}
        comparison.missed = missed if all(message.id in expected for message in self._dialogue) else None
        if comparison.missed != set():
            comparison.correction = entries
        return comparison

    async def _edited(
        self, entries: list[ConversationEntry], places: dict[str, int], head: pb.Run | None
    ) -> ag.UserMessage | None:
        """The message to submit again, in place of the ledger's."""
        for message, following in zip(self._dialogue, [*self._dialogue[1:], None], strict=False):
            if message.role != "user" or message.id not in places:
                continue
            known = entries[places[message.id]]
            if known.message.role != "user":
                raise invalid("messages", f"gives a user message the id of another, {message.id!r}")
            if following:
                # With an answer that is no longer the conversation's, it is a copy from before an edit.
                if following.id in places and not self._holds(known.message):
                    return message
            elif not self._holds(known.message) or not await self._same_files(message, known.source):
                return message
            elif not self._input.resume:
                # Trying a run again loses nothing if it ended before it had said or called anything.
                cut_off = head is not None and head.status in _CUT_OFF and head.run_id == known.source.run_id
                retried = cut_off and known is entries[-1] and known.source.run_id != self._input.run_id
                retried &= not forwarded.wants_to_proceed(self._input)
                if forwarded.wants_regeneration(self._input) or retried:
                    return message
        return None

    async def _same_files(self, message: ag.UserMessage, known: pb.Message) -> bool:
        files = await self._thread.files(message)
        return [len(file.data) for file in files] == [blob.size for blob in known.files] and [
            file.data for file in files
        ] == [await self._thread.blob(blob.blob_id) for blob in known.files]

    def _holds(self, message: ag.Message) -> bool:
        copy = self._by_id.get(message.id)
        return copy is not None and text_of(copy) == text_of(message)

    def entries(self, conversation: list[pb.Message], proceeding: bool = False) -> list[ConversationEntry]:
        """A front-end tool's result keeps the id that the client gave it."""
        results = {
            (message.tool_call_id, text_of(message)): message
            for message in self._dialogue
            if message.role == "tool"
        }
        ids = MessageIds()
        rendered = [(message, source) for source in conversation for message in render(source, ids)]
        free_call_ids(rendered, proceeding)
        taken = {message.id for message, _ in rendered}
        entries = []
        for message, source in rendered:
            if message.role == "tool" and message.id not in self._by_id:
                copy = results.pop((message.tool_call_id, text_of(message)), None)
                message = copy if copy and copy.id not in taken else message
            entries.append(ConversationEntry(message, source))
        if self._own is None:
            self._own = self._own_messages(entries)
        return entries

    def _own_messages(self, entries: list[ConversationEntry]) -> list[ag.Message]:
        if self._thread.is_new and self._trailing:
            first = self._trailing[0].id
        elif entries and entries[0].message.id in self._by_id:
            first = entries[0].message.id
        else:
            # Turns that come before the ledger's first may be rewound ones.
            first = next(
                (
                    message.id
                    for message in self._dialogue
                    if message.role == "user" and not self._thread.is_new
                ),
                "",
            )
        ids = [message.id for message in self._input.messages]
        start = ids.index(first) if first in self._by_id else len(ids)
        known = {entry.message.id for entry in entries}
        return [
            message
            for place, message in enumerate(self._input.messages)
            if message.role in _CLIENTS_OWN or (place < start and message.id not in known)
        ]

    @property
    def earlier(self) -> list[ag.Message]:
        """The dialogue without the user's messages at its end."""
        trailing = {id(message) for message in self._trailing}
        return [message for message in self._dialogue if id(message) not in trailing]

    def hand_over_earlier(self) -> None:
        """The ledger has taken them, so they are no longer the client's own."""
        self._own = [message for message in self._input.messages if message.role in _CLIENTS_OWN]

    @property
    def has_foreign_turns(self) -> bool:
        return any(message.role == "user" for message in self._own or ())

    async def restate(
        self, entries: list[ConversationEntry], unsent: Sequence[ag.UserMessage], afresh: bool = False
    ) -> list[ag.Event]:
        """The snapshots after which the client holds `entries`, then `unsent`.

        `afresh` first takes away what has been streamed since it held `held`.
        """
        own = self._own or []
        messages = [*own, *await self._with_files(entries), *unsent]
        events: list[ag.Event] = [ag.MessagesSnapshotEvent(messages=messages)]
        # A snapshot appends what the client lacks and moves nothing, so a shorter one first clears the way.
        # Results are left out of the comparison, since clients move them next to their calls.
        wanted = [message.id for message in messages[len(own) :] if message.role != "tool"]
        kept = set(wanted)
        held = [message.id for message in self.held if message.id in kept]
        if afresh:
            held.append("")
        if misplaced := next((id for id, other in zip(wanted, held, strict=False) if id != other), None):
            cut = [message.id for message in messages].index(misplaced)
            events.insert(0, ag.MessagesSnapshotEvent(messages=messages[:cut]))
        self.held = messages
        return events

    def make_removable(self, reasoning_ids: list[str]) -> list[ag.Event]:
        """Turns reasoning into empty messages of another role, which the next snapshot can take away.

        A client keeps all its reasoning when it gets a snapshot that has none.
        """
        blanks = [ag.AssistantMessage(id=id, content="") for id in reasoning_ids]
        return [ag.MessagesSnapshotEvent(messages=[*self.held, *blanks])] if blanks else []

    async def _with_files(self, entries: list[ConversationEntry]) -> list[ag.Message]:
        """The newest files go inline. The rest are handles, since the client sends all of it back."""
        messages, room = [], limits.AGUI_INLINE_FILES
        for entry in reversed(entries):
            message = entry.message
            if message.role == "user" and self._holds(message) and message.id not in self._without_files:
                message = self._by_id[message.id]
            elif entry.source.files:
                data = {}
                for blob in entry.source.files:
                    if blob.size <= room:
                        room -= blob.size
                        data[blob.blob_id] = await self._thread.blob(blob.blob_id)
                message = ag.UserMessage(id=message.id, content=with_files(entry.source, data))
            messages.append(message)
        return messages[::-1]

    def calls(self) -> dict[str, bool]:
        """The id of each call that the client holds, and whether it is without a result."""
        calls: dict[str, bool] = {}
        for message in self.held:
            if message.role == "assistant" and message.tool_calls:
                calls.update((call.id, True) for call in message.tool_calls)
            elif message.role == "tool":
                calls[message.tool_call_id] = False
        return calls
