"""The caller's side of a live call. It lasts while the agent's connections come and go."""

import asyncio
from typing import NamedTuple, Protocol
from uuid import uuid4

from runcontrol.backlog import Backlog
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import live_pb2 as live
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused
from runcontrol_server.contract.live import Frame, Play
from runcontrol_server.control.budget import Share, no_room
from runcontrol_server.control.live.unanswered import Unanswered

# What the caller says while the agent is being connected waits this long for it.
_CONNECTING_SECONDS = 10
# A worker that is behind with its reading is looked at again after this long.
_RETRY_SECONDS = 0.005
_CLEAR_MEDIA = live.LiveRunResponse(clear_media=True).SerializeToString()


class AgentSide(Protocol):
    @property
    def takes_frames(self) -> bool: ...

    @property
    def is_behind(self) -> bool: ...

    def deliver(self, frame: Frame | None) -> None: ...

    async def disconnect(self, reason: str) -> None:
        """Returns when nothing of the agent acts any more."""


class Closing(NamedTuple):
    """Why a call ends: how its open exchange is stopped, and what its caller is told."""

    stop: pb.Stop
    error: Exception | None = None


class Line:
    def __init__(self, room: Share) -> None:
        # What its frames hold of --max-in-flight. None once the caller has left.
        self.room: Share | None = room
        self.id = uuid4().hex
        self.is_admitted = False
        self.agent: AgentSide | None = None
        # The exchanges that the agent has asked for, and that have not ended.
        self.exchanges = 0
        self.closing: Closing | None = None
        # The server is shutting down, so the call is to end as soon as nothing would be cut off.
        self.is_winding_down = False
        self.has_all_frames = False
        # Set when any of the above has changed.
        self.changed = asyncio.Event()
        # The call's last event, once that is known.
        self.last_sequence = 0
        # Set when the session is free of the call.
        self.over = asyncio.Event()
        self.unanswered = Unanswered()
        self._inward = Backlog[Frame](_CONNECTING_SECONDS)
        # The size of the frames in `_inward` that are not media.
        self._inward_size = 0
        self._retry: asyncio.TimerHandle | None = None
        self._settled_messages = self._told_settled_messages = 0
        self._outward = Backlog[bytes]()
        self._has_response, self._events_sent = asyncio.Event(), asyncio.Event()

    def close(self, stop: pb.Stop, error: Exception | None = None) -> None:
        """The first cause wins."""
        if not self.closing:
            self.closing = Closing(stop, error)
            self.changed.set()

    def close_for_shutdown(self) -> None:
        reason = "The server is shutting down"
        error = Refused("SHUTTING_DOWN", f"{reason}. Connect again to go on with the conversation")
        self.close(pb.Stop(cause=pb.STOP_CAUSE_SHUTDOWN, reason=reason), error)

    def wind_down(self) -> None:
        self.is_winding_down = True
        self.changed.set()

    async def disconnect(self, reason: str) -> None:
        """Stops the agent. The call connects it again once the session's commands are done."""
        if self.agent:
            await self.agent.disconnect(reason)

    def _fit(self) -> bool:
        """Drops media until the server has room for the call's frames. Tells whether it has."""
        inward, outward = self._inward, self._outward
        while self.room and not self.room.try_hold(
            self.unanswered.size + self._inward_size + inward.media_size + outward.media_size
        ):
            if not (
                self.unanswered.forget_speech() or outward.drop_oldest_media() or inward.drop_oldest_media()
            ):
                return False
        return True

    # From the caller to the agent

    @property
    def has_untaken_frames(self) -> bool:
        return bool(self._inward.others or self.unanswered.never_taken)

    def receive(self, frame: Frame) -> None:
        if frame.is_media:
            self._inward.put_media(frame, len(frame.data), frame.media_type)
        else:
            untaken = self.unanswered.never_taken
            self._inward_size += frame.size
            size = self._inward_size + sum(other.size for other in untaken)
            waiting = len(untaken) + self._inward.others
            if waiting >= limits.LIVE_WAITING_FRAMES or size > limits.LIVE_WAITING_TEXT:
                raise Refused("QUEUE_FULL", f"The agent has yet to take {waiting} messages and signals")
            self._inward.put(frame)
        self._pass_on()
        if not self._fit():
            raise no_room("frames")

    def receive_the_end(self) -> None:
        self.has_all_frames = True
        self._pass_on()
        self.changed.set()

    def _pass_on(self) -> None:
        agent = self.agent
        while agent and agent.takes_frames:
            if agent.is_behind:
                if not self._retry:
                    self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._try_again)
                return
            frame = self._inward.take()
            if frame is None:
                if self.has_all_frames:
                    agent.deliver(None)
                return
            if not frame.is_media:
                self._inward_size -= frame.size
            self.unanswered.note_sent(frame)
            agent.deliver(frame)

    def _try_again(self) -> None:
        self._retry = None
        self._pass_on()

    def resume(self) -> None:
        """Gives a new connection what the last one had left unanswered."""
        assert self.agent
        for frame in self.unanswered.again():
            self.agent.deliver(frame)
        self._pass_on()

    # From the agent and the ledger to the caller

    def play(self, play: Play) -> None:
        if not self.exchanges:
            # An agent that answers without an exchange, as an interpreter may, has heard what was said.
            self.unanswered.forget_speech()
        media = live.Media(data=play.data, media_type=play.media_type, author=play.author)
        self._outward.put_media(
            live.LiveRunResponse(media=media).SerializeToString(), len(play.data), play.media_type
        )
        self._fit()
        self._has_response.set()

    def confirm(self, settled_messages: int) -> None:
        self._settled_messages = max(self._settled_messages, settled_messages)
        self._has_response.set()

    def clear_media(self) -> None:
        self._outward.clear_media()
        # For a caller that has stopped reading, more of these would add nothing.
        if self._outward.others < limits.LIVE_WAITING_FRAMES:
            self._outward.put(_CLEAR_MEDIA)
        self._has_response.set()

    async def send_events(self, responses: list[bytes]) -> None:
        """Returns when they have been sent. Later events wait in the ledger meanwhile."""
        self._events_sent.clear()
        for response in responses:
            self._outward.put(response)
        self._has_response.set()
        await self._events_sent.wait()

    def wake(self) -> None:
        self._has_response.set()

    def take_response(self) -> bytes | None:
        outward = self._outward
        if not outward.others:
            self._events_sent.set()
        if (settled := self._settled_messages) > self._told_settled_messages:
            self._told_settled_messages = settled
            return live.LiveRunResponse(settled_messages=settled).SerializeToString()
        response = outward.take()
        if response is None:
            self._fit()
            self._has_response.clear()
        elif outward.dropped:
            # Concatenated messages are merged.
            response += live.LiveRunResponse(dropped_frames=outward.dropped).SerializeToString()
            outward.dropped = 0
        return response

    async def wait_for_response(self) -> None:
        await self._has_response.wait()
