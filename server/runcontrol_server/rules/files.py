"""Which snapshot holds a session's files."""

from runcontrol_server.stored.v1 import stored_pb2 as stored


def current(summary: stored.Summary, head: stored.RunRecord | None) -> bytes:
    """Empty if the session has never had a folder."""
    return summary.workspace.snapshot or (head.files.after if head else b"")
