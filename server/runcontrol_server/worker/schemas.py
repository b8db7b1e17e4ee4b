"""Checks answers against JSON Schemas, in a process that lives for one check and at most a second of CPU."""

import signal
import socket

import msgspec
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from runcontrol_server.contract import jsontext


def _problem(schema_json: str, payload_json: str, secret: bool) -> str:
    schema = jsontext.loads(schema_json)
    try:
        # With an empty registry, a reference to anywhere else fails instead of being fetched.
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        error = best_match(validator.iter_errors(jsontext.loads(payload_json)))
    except Exception as broken:
        return f"its schema cannot be applied ({type(broken).__name__}), so it can only be cancelled"
    if error is None:
        return ""
    return f"it fails the schema's {error.validator!r}" if secret else f"{error.json_path}: {error.message}"


def serve(connection: socket.socket) -> None:
    """Reads (schema, payload, secret) triples, and writes the problem of each, or an empty string."""
    signal.setitimer(signal.ITIMER_PROF, 1)
    with connection.makefile("rb") as stream:
        checks = msgspec.msgpack.decode(stream.read())
    connection.sendall(msgspec.msgpack.encode([_problem(*check) for check in checks]))
