"""The methods of both clients that read a session's workspace, as the ledger has it."""

import os
from collections.abc import AsyncGenerator, Iterable

from runcontrol._connection import Connection
from runcontrol._operations import chunks_of, joined, pages_of
from runcontrol.v1 import ledger_pb2 as ledger
from runcontrol.v1 import run_control_pb2 as api

FilePath = str | bytes | os.PathLike[str] | ledger.FileEntry | ledger.FileChange


def exact_path(path: FilePath) -> bytes:
    if isinstance(path, ledger.FileEntry | ledger.FileChange):
        return path.raw_path or path.path.encode()
    name = os.fspath(path)
    return name if isinstance(name, bytes) else name.encode(errors="surrogateescape")


async def list_files(
    connection: Connection,
    session_id: str,
    run_id: str = "",
    *,
    before: bool = False,
    prefix: str = "",
    page_size: int = 0,
) -> AsyncGenerator[Iterable[ledger.FileEntry], None]:
    """The files, folders and links that a run left, or with `before` found. By default, the latest."""
    request = api.ListFilesRequest(
        session_id=session_id, run_id=run_id, before=before, prefix=prefix, page_size=page_size
    )
    async for page in pages_of(connection, "ListFiles", request):
        yield page.files


async def list_file_changes(
    connection: Connection, session_id: str, run_id: str, *, page_size: int = 0
) -> AsyncGenerator[Iterable[ledger.FileChange], None]:
    """What a run changed in the workspace."""
    request = api.ListFileChangesRequest(session_id=session_id, run_id=run_id, page_size=page_size)
    async for page in pages_of(connection, "ListFileChanges", request):
        yield page.changes


def iter_file(
    connection: Connection, session_id: str, path: FilePath, run_id: str = "", *, before: bool = False
) -> AsyncGenerator[Iterable[bytes], None]:
    """The bytes of a file as a run left it, or with `before` found it, in chunks. By default, the latest."""
    request = api.ReadFileRequest(
        session_id=session_id, run_id=run_id, before=before, raw_path=exact_path(path)
    )
    # A second call could find another version of the file, which must not be joined to the first.
    return chunks_of(connection, "ReadFile", request, resumes=False)


async def read_file(
    connection: Connection, session_id: str, path: FilePath, run_id: str = "", *, before: bool = False
) -> bytes:
    """The bytes of a file as a run left it, or with `before` found it. By default, the latest."""
    return await joined(iter_file(connection, session_id, path, run_id, before=before))
