"""Which values of a checkpoint are unpickled."""

import base64
import enum
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from subprocess import Popen
from typing import Any, Literal
from zoneinfo import ZoneInfo

import pytest
from agent_framework import Message, WorkflowEvent
from agent_framework._workflows._checkpoint_encoding import encode_checkpoint_value
from packaging.version import Version

from runcontrol_server.adapters.agent_framework.pickles import Pickles
from runcontrol_server.adapters.agent_framework.typed import response
from runcontrol_server.agent import AgentError


class Size(enum.Enum):
    SMALL = 1


@dataclass
class Release:
    version: Version
    size: Size


def touch(path):
    Path(path).touch()


def test_what_the_framework_stored_of_ordinary_values_loads():
    values = {
        "own": Release(Version("1.2"), Size.SMALL),
        "time": datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Rome")),
        "others": [(1, 2), {3}, Decimal("1.5"), Path("a"), defaultdict(list, a=[1]), b"bytes"],
        "types": [list[Message], str | None, Literal["yes", "no"], dict[str, Any]],
    }
    request = WorkflowEvent.request_info("id", "executor", Message("user", ["hi"]), Release)
    loaded = Pickles([], [Release]).decode(encode_checkpoint_value([values, request]), set())
    assert (loaded[0], loaded[1].data.text, loaded[1].response_type) == (values, "hi", Release)


@pytest.mark.parametrize(
    "name",
    [
        "os:mkdir",
        "builtins:open",
        "logging:FileHandler",
        "runcontrol_server.testing:Server",
        f"{__name__}:touch",
        f"{__name__}:{Popen.__name__}",
        f"{__name__}:pytest.Pytester",
        "packaging.version:Version",
        "no_such_package:Thing",
    ],
)
def test_nothing_else_is_called(tmp_path, name):
    module, _, attribute = name.partition(":")
    call = f"\x80\x04c{module}\n{attribute}\n(V{tmp_path}/made\ntR.".encode("latin-1")
    with pytest.raises(AgentError, match=name):
        Pickles([touch], []).decode({"__pickled__": base64.b64encode(call).decode(), "__type__": name}, set())
    assert list(tmp_path.iterdir()) == []


def test_a_stored_response_type_is_never_run_as_source(tmp_path):
    source = f"open('{tmp_path}/made', 'w') and str"
    assert (response("a", source), response(["a"], list[source])) == ("a", ["a"])
    assert list(tmp_path.iterdir()) == []
