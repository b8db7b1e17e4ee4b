"""The table of RPCs, with the method of the service that answers each."""

import re
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.control.service import Service

SERVICE = api.DESCRIPTOR.services_by_name["RunControl"]


@dataclass(frozen=True)
class Rpc:
    name: str
    request: type[Message]
    response: type[Message]
    streaming: bool
    # The service's method: it takes the request and the `Caller`.
    call: Any


def rpcs(service: Service) -> list[Rpc]:
    return [
        Rpc(
            method.name,
            GetMessageClass(method.input_type),
            GetMessageClass(method.output_type),
            method.server_streaming,
            getattr(service, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()),
        )
        for method in SERVICE.methods
    ]
