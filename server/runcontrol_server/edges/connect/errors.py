"""Errors in the form that the Connect library sends."""

import re
from collections.abc import Iterable

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from google.protobuf import duration_pb2
from google.rpc import error_details_pb2
from protobuf import Registry, wkt
from protobuf.wkt.google.protobuf.descriptor_pb import DescriptorProto

from runcontrol_server.edges.common.errors import refusal, status_of


def _name_for_json(messages: Iterable[DescriptorProto]) -> None:
    for message in messages:
        for field in message.field:
            field.json_name = re.sub("_(.)", lambda match: match[1].upper(), field.name)
        _name_for_json(message.nested_type)


def _detail_types() -> Registry:
    """The library shows a detail as readable JSON only if it is a message of its own protobuf package."""
    modules = duration_pb2, error_details_pb2
    files = [wkt.FileDescriptorProto.from_binary(module.DESCRIPTOR.serialized_pb) for module in modules]
    for file in files:
        _name_for_json(file.message_type)
    return wkt.FileDescriptorSet(file=files).to_registry()


_DETAILS = _detail_types()


def connect_error(error: Exception) -> ConnectError:
    refused = refusal(error)
    details = [
        described.type.from_binary(detail.value)
        for detail in status_of(refused).details
        if (described := _DETAILS.message(detail.TypeName()))
    ]
    return ConnectError(Code[refused.code], refused.message, details)
