"""What is compared."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

TOOL_LOG = "DIFFERENTIAL_TOOL_LOG"

# A UUID, or the run of hex digits in an id or a signature.
_RANDOM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{24,}")


@dataclass
class Outcome:
    """How a turn ended."""

    # What the agent said, as the client's `Result.text` has it: its messages, with a blank line between them.
    text: str = ""
    # Its structured output, as JSON values.
    output: Any = None
    state: dict = field(default_factory=dict)
    # The input and output tokens of this turn alone.
    usage: tuple = (0, 0)
    # "completed", "input_required" or "failed".
    status: str = "completed"


@dataclass
class Record:
    """What one side did."""

    requests: list
    # The `[name, arguments]` of each tool that ran. They are sorted, since parallel tools have no order.
    tools: list
    outcomes: list


def ran(name, /, **arguments):
    """Notes that a tool ran, or a callback or anything else that must run as often on both sides."""
    with open(os.environ[TOOL_LOG], "a") as log:
        log.write(json.dumps([name, arguments], sort_keys=True) + "\n")


def normalised(value):
    """Numbers the random ids in JSON values in their order of appearance, so that equal ids stay equal."""
    numbers = {}
    text = json.dumps(value, sort_keys=True)
    return json.loads(_RANDOM.sub(lambda match: f"<{numbers.setdefault(match[0], len(numbers))}>", text))
