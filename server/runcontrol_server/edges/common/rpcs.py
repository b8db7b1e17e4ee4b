"""The table of RPCs, with the method of the service that answers each."""

import re
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid, too_large
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.service import Service

SERVICE = api.DESCRIPTOR.services_by_name["RunControl"]
# The requests of all others are small, so they never wait for room.
UPLOADS = frozenset(("StartRun", "ExecuteRun", "CreateSession"))


def check_size(size: int, upload: bool) -> None:
    if size > (limits.MESSAGE if upload else limits.SMALL):
        raise too_large("request", limits.REQUEST if upload else limits.SMALL)


def parse(kind: type[Message], data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise invalid("request", f"is not a valid {kind.__name__}, or has text that is not UTF-8") from None


@dataclass(frozen=True)
class Rpc:
    name: str
    request: type[Message]
    response: type[Message]
    streaming: bool
    # It takes a stream of requests, which `call` gets in place of the request.
    two_way: bool
    # The service's method: it takes the request and the `Caller`.
    call: Any

    @property
    def lasts(self) -> bool:
        """Whether it can go on for long enough to outlive its credential."""
        return self.streaming or self.name == "ExecuteRun"

    async def answer(self, request: Message, caller: Caller) -> Any:
        """The response of a unary RPC, which the call then holds in the budget."""
        share = caller.call.response
        if self.name.startswith(("Get", "List", "Search")):
            while True:
                response = await self.call(request, caller)
                if share.try_hold(size := response.ByteSize()):
                    return response
                # It can be read again, so it need not wait in memory.
                del response
                share.release()
                await share.hold(size)
        answering = self.call(request, caller)
        del request
        response = await answering
        share.overdraw(response.ByteSize())
        return response


def rpcs(service: Service) -> list[Rpc]:
    return [
        Rpc(
            method.name,
            GetMessageClass(method.input_type),
            GetMessageClass(method.output_type),
            method.server_streaming,
            method.client_streaming,
            getattr(service, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()),
        )
        for method in SERVICE.methods
    ]
