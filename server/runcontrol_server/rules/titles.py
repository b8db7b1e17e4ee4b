"""A session's title: the one that was set, or else the beginning of the first user message."""

import re

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.stored.v1 import stored_pb2 as stored

# Only so many of a conversation's first runs can give its title, so a rewind past them need not look for it.
OPENING_RUNS = 16
_DRAWN_LENGTH = 80
_SPACE_OR_CONTROL = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")


def one_line(text: str) -> str:
    return _SPACE_OR_CONTROL.sub(" ", text).strip()


def checked(title: str) -> str:
    if len(title := one_line(title)) > limits.TITLE:
        raise invalid("title", f"has {len(title)} characters; the limit is {limits.TITLE}")
    return title


def drawn_from(message: pb.Message) -> str:
    """Empty unless it is a user's message."""
    if message.role != pb.ROLE_USER:
        return ""
    text = message.text.strip() or ", ".join(file.name for file in message.files) or message.data_json
    line = one_line(text[: 16 * _DRAWN_LENGTH])
    if len(line) <= _DRAWN_LENGTH:
        return line
    last_space = line.rfind(" ", _DRAWN_LENGTH // 2, _DRAWN_LENGTH)
    return line[: last_space if last_space > 0 else _DRAWN_LENGTH - 1] + "…"


def set_drawn(summary: stored.Summary, title: str) -> None:
    summary.drawn_title = title
    if not summary.session.title_is_set:
        summary.session.title = title


def set_own(summary: stored.Summary, title: str) -> None:
    """An empty one goes back to the drawn title."""
    summary.session.title, summary.session.title_is_set = title or summary.drawn_title, bool(title)


def own(session: pb.Session) -> str:
    return session.title if session.title_is_set else ""
