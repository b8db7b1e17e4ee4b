"""What a model is told of a call that the user declined."""

from typing import Any

from runcontrol_server.contract.reports import DECLINED


def reason_in(payload: Any) -> str:
    """The reason that an approval's answer gives for denying the call, if it gives one."""
    denies = isinstance(payload, dict) and payload.get("approved") is False
    reason = payload.get("reason") if denies else None
    return reason.strip() if isinstance(reason, str) else ""


def explained(payload: Any) -> str:
    reason = reason_in(payload)
    return f"{DECLINED} The user's reason: {reason}" if reason else DECLINED
