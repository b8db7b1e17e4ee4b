"""What a delivery says of a run. It has nothing that a user, a model or a tool has said."""

from hashlib import blake2b
from typing import Any

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.telemetry import facts


def id_of(session_key: int, run: pb.Run) -> str:
    """A position can change in a fail-over. A run whose end is lost in one ends anew, which is news."""
    names = msgspec.msgpack.encode((session_key, run.run_id, run.end_time.ToNanoseconds()))
    return f"msg_{blake2b(names, digest_size=16).hexdigest()}"


def body_of(tenant: str, run: pb.Run, session_deleted: bool) -> bytes:
    status = facts.STATUSES[run.status]
    data: dict[str, Any] = {
        "tenant": tenant,
        "session_id": run.session_id,
        "run_id": run.run_id,
        "agent": run.agent,
        "user_id": run.user_id,
        "status": status,
        "labels": dict(sorted(run.labels.items())),
        "session_deleted": session_deleted,
    }
    if run.status == pb.RUN_STATUS_FAILED:
        data["failure_code"] = run.failure.code
    elif run.status == pb.RUN_STATUS_CANCELLED:
        data["stop_cause"] = facts.CAUSES[run.stop.cause]
    return msgspec.json.encode(
        {"type": f"run.{status}", "timestamp": run.end_time.ToJsonString(), "data": data}
    )
