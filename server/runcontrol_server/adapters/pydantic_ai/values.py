"""The agent's values as JSON."""

from typing import Any

from pydantic_core import to_jsonable_python

from runcontrol_server.agent import encodable


def jsonable(value: Any) -> Any:
    return to_jsonable_python(encodable(value), serialize_unknown=True, bytes_mode="base64")
