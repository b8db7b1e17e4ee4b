"""What the edge reads about a thread."""

import asyncio
from collections.abc import AsyncGenerator, Container
from contextlib import aclosing
from typing import Final

from ag_ui import core as ag

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.contract.reports import CLIENT_TOOL
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.service import Service
from runcontrol_server.edges.agui import request

# When a client drops a request and sends another, the new one may arrive before the drop is noticed.
_SECONDS_TO_NOTICE_A_DROP: Final = 1
# A conversation is in memory as the ledger's messages, as AG-UI's, and as the text of a snapshot.
_COPIES: Final = 3
_MESSAGE_OVERHEAD: Final = 256


def _too_many_files() -> Refused:
    return invalid("messages", f"has one with over {limits.REQUEST // limits.MIB} MiB of files")


def is_being_rewound(ended: pb.Run) -> bool:
    """Whether a Rewound follows the run's end. Undo actions can come between the two."""
    return ended.stop.rewind and ended.HasField("start_time")


class Thread:
    def __init__(self, service: Service, caller: Caller, thread_id: str) -> None:
        self.id = thread_id
        self.session = pb.Session()
        self._service = service
        self._caller = caller
        # What the client's own transcript takes, beside what is read from the ledger.
        self._base = caller.call.transcript.size

    @property
    def exists(self) -> bool:
        return bool(self.session.session_id)

    @property
    def is_new(self) -> bool:
        return not self.session.last_sequence

    @property
    def state(self) -> dict[str, str]:
        """The JSON text of each key."""
        return jsontext.split(self.session.state_json)

    @property
    def pending_calls(self) -> list[pb.Interrupt]:
        """The interrupts that stand for calls to front-end tools."""
        return [interrupt for interrupt in self.session.open_interrupts if interrupt.reason == CLIENT_TOOL]

    async def load(self) -> None:
        try:
            found = await self._service.get_session(api.GetSessionRequest(session_id=self.id), self._caller)
            self.session = found.session
        except Refused as error:
            if error.reason != "SESSION_NOT_FOUND":
                raise
            self.session = pb.Session()

    async def create(self, asked: api.CreateSessionRequest) -> None:
        asked.session_id = self.id
        self.session = (await self._service.create_session(asked, self._caller)).session

    async def run(self, run_id: str) -> pb.Run | None:
        if not (self.exists and run_id):
            return None
        try:
            asked = api.GetRunRequest(session_id=self.id, run_id=run_id)
            return (await self._service.get_run(asked, self._caller)).run
        except Refused as error:
            if error.reason != "RUN_NOT_FOUND":
                raise
            return None

    async def first_message(self, newest_first: bool = False) -> pb.Message | None:
        asked = api.ListMessagesRequest(session_id=self.id, page_size=1, newest_first=newest_first)
        return next(iter((await self._service.list_messages(asked, self._caller)).messages), None)

    def give_back(self, size: int) -> None:
        """The client's transcript has become smaller by so many bytes."""
        share = self._caller.call.transcript
        self._base -= size
        share.overdraw(share.size - size)

    async def _page(self, token: str) -> api.ListMessagesResponse:
        # SQLite's short reads never yield, so a long conversation would block the loop.
        await asyncio.sleep(0)
        asked = api.ListMessagesRequest(session_id=self.id, page_size=limits.PAGE_SIZE, page_token=token)
        return await self._service.list_messages(asked, self._caller)

    async def has_only_other_messages(self, ids: Container[str]) -> bool:
        """Whether the conversation has messages, and none with these ids. It holds one page at a time."""
        token = ""
        while self.exists:
            page = await self._page(token)
            if any(message.message_id in ids for message in page.messages):
                break
            if not page.next_page_token:
                return bool(token or page.messages)
            token = page.next_page_token
        return False

    async def conversation(self) -> list[pb.Message]:
        """The call holds room for it from then on, and for the snapshot that is made of it."""
        messages: list[pb.Message] = []
        share, token, size, files = self._caller.call.transcript, "", 0, 0
        while self.exists:
            page = await self._page(token)
            more = page.ByteSize() + _MESSAGE_OVERHEAD * len(page.messages)
            more_files = sum(blob.size for message in page.messages for blob in message.files)
            if size + more > limits.AGUI_CONVERSATION:
                most = limits.AGUI_CONVERSATION // limits.MIB
                raise invalid("threadId", f"has a conversation of over {most} MiB, too much for a snapshot")
            needed = self._base + _COPIES * (size + more + min(files + more_files, limits.AGUI_INLINE_FILES))
            if needed > share.size and not share.try_hold(needed):
                # It can be read again, so it need not wait in memory.
                del page
                await share.hold(needed)
                continue
            messages += page.messages
            size, files = size + more, files + more_files
            if not (token := page.next_page_token):
                break
        return messages

    async def blob(self, blob_id: str, most: int = limits.REQUEST) -> bytes:
        """Refuses one of over `most` bytes, without reading the rest."""
        asked, data = api.ReadBlobRequest(session_id=self.id, blob_id=blob_id), bytearray()
        async with aclosing(self._service.read_blob(asked, self._caller)) as parts:
            async for part in parts:
                data += api.ReadBlobResponse.FromString(part).data
                if len(data) > most:
                    raise _too_many_files()
        return bytes(data)

    async def files(self, message: ag.UserMessage) -> list[pb.File]:
        parts = list(filter(request.is_readable, request.media_of(message)))
        # A handle is small in the request, and its size is not known until it is read.
        handles = any(part.source.type != "data" for part in parts)
        size = limits.REQUEST if handles else sum(len(part.source.value) for part in parts)
        if size > self._caller.call.request.size:
            await self._caller.call.request.hold(size)
        files, room = [], limits.REQUEST
        for part in parts:
            source = part.source
            data = (
                request.inline_data(source) if source.type == "data" else await self.blob(source.value, room)
            )
            if (room := room - len(data)) < 0:
                raise _too_many_files()
            files.append(request.file_of(part, data))
        return files

    def watch(self, run_id: str, after: int = 0) -> AsyncGenerator[bytes, None]:
        asked = api.WatchRequest(session_id=self.id, run_id=run_id, after_sequence=after)
        return self._service.watch(asked, self._caller)

    def start(self, asked: api.StartRunRequest) -> AsyncGenerator[bytes, None]:
        asked.session_id = self.id
        return self._service.start_run(asked, self._caller)

    async def _events(self, run_id: str, after: int = 0) -> AsyncGenerator[pb.Event, None]:
        async with aclosing(self.watch(run_id, after)) as responses:
            async for response in responses:
                for event in api.WatchResponse.FromString(response).events:
                    yield event

    async def undoing(self, after: int, for_run_id: str = "") -> AsyncGenerator[list[pb.Effect], None]:
        """Follows a rewind's undo actions until the head has moved, or else until that waiting run goes on.

        An empty list stands for a heartbeat.
        """
        async with aclosing(self.watch("", after)) as responses:
            async for response in responses:
                batch = api.WatchResponse.FromString(response)
                yield [event.undo_changed for event in batch.events if event.HasField("undo_changed")]
                has_moved = any(event.HasField("rewound") for event in batch.events)
                if batch.run_id == for_run_id if for_run_id else has_moved:
                    return

    async def accepted(self, run_id: str) -> pb.RunAccepted:
        async with aclosing(self._events(run_id)) as events:
            return (await anext(events)).run_accepted

    async def keys_written(self, run_id: str, held: Container[str]) -> set[str]:
        """The state keys that an ended run wrote, unless as the input of a message in `held`."""
        keys: set[str] = set()
        skip = False
        async with aclosing(self._events(run_id)) as events:
            async for event in events:
                if event.HasField("run_accepted"):
                    # The input's state is the run's first change.
                    skip = bool(event.run_accepted.state_json) and event.run_accepted.message_id in held
                elif event.HasField("state_changed"):
                    if not skip:
                        keys.update(jsontext.split(event.state_changed.set_json))
                        keys.update(event.state_changed.removed_keys)
                    skip = False
        return keys

    async def wait_if_stopping(self) -> bool:
        """Tells whether the active run has ended, with any rewind that its stop asked for."""
        run = await self.run(self.session.active_run_id)
        if run is None or run.HasField("end_time"):
            return True
        try:
            async with (
                asyncio.timeout(None if run.HasField("stop") else _SECONDS_TO_NOTICE_A_DROP) as deadline,
                aclosing(self._events(run.run_id, self.session.last_sequence)) as events,
            ):
                async for event in events:
                    if event.HasField("run_stopping"):
                        deadline.reschedule(None)
                    elif is_being_rewound(event.run_ended):
                        async for _ in self.undoing(event.sequence):
                            pass
        except TimeoutError:
            return False
        return True
