"""The operations that read a session's files from the ledger, a page or a piece at a time."""

import stat
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits, storage
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.catalog import Catalog
from runcontrol_server.ledger.ledger import StoredSession
from runcontrol_server.rules import fields, files
from runcontrol_server.workspace.entries import alike, public_change, public_entry, shown
from runcontrol_server.workspace.snapshots import Reader

Item = TypeVar("Item", pb.FileEntry, pb.FileChange)


class FileBrowser(Catalog):
    async def list_files(self, request: api.ListFilesRequest, caller: Caller) -> api.ListFilesResponse:
        reader, root = await self._snapshot(request, caller)
        prefix = request.prefix.encode()

        async def listed() -> AsyncGenerator[pb.FileEntry, None]:
            async for path, entry in reader.entries(root, max(prefix, _start(request.page_token))):
                if not path.startswith(prefix):
                    return
                if public := public_entry(path, entry):
                    yield public

        page, token = await _page(listed(), request.page_size)
        return api.ListFilesResponse(files=page, next_page_token=token)

    async def list_file_changes(
        self, request: api.ListFileChangesRequest, caller: Caller
    ) -> api.ListFileChangesResponse:
        found = await self._find(caller, request.session_id)
        taken = (await self._run(found, request.run_id)).files
        changes = self._snapshot_reader(found).changes(taken.before, taken.after, _start(request.page_token))
        listed = (public_change(change) async for change in changes if not alike(change.before, change.after))
        page, token = await _page(listed, request.page_size)
        return api.ListFileChangesResponse(changes=page, next_page_token=token)

    async def read_file(self, request: api.ReadFileRequest, caller: Caller) -> AsyncGenerator[bytes, None]:
        reader, root = await self._snapshot(request, caller)
        if not (path := request.raw_path or request.path.encode()):
            raise invalid("path", "is required")
        share = caller.call.response
        # The reader holds parts between responses too, so the room is kept from the first to the last.
        await share.hold(storage.PART)
        entry = await reader.find(root, path)
        if not (entry and stat.S_ISREG(entry.mode)):
            raise Refused("BLOB_NOT_FOUND", f"The session has no file {shown(path)!r} at that point")
        if not entry.places:
            yield b""
        for place in entry.places:
            response = api.ReadFileResponse(data=await reader.read(place)).SerializeToString()
            share.overdraw(len(response))
            yield response
        share.release()

    async def _snapshot(
        self, request: api.ListFilesRequest | api.ReadFileRequest, caller: Caller
    ) -> tuple[Reader, bytes]:
        found = await self._find(caller, request.session_id)
        if request.run_id or request.before:
            taken = (await self._run(found, request.run_id)).files
            root = taken.before if request.before else taken.after
        else:
            root = files.current(found.summary, await self._ledger.run(found.address.key, found.summary.head))
        return self._snapshot_reader(found), root

    def _snapshot_reader(self, found: StoredSession) -> Reader:
        return Reader(lambda blob_id, part: self._ledger.blob_part(found.address.key, blob_id, part))


def _start(page_token: str) -> bytes:
    try:
        return bytes.fromhex(page_token)
    except ValueError:
        raise invalid("page_token", "is not one that this call gave") from None


async def _page(items: AsyncGenerator[Item, None], page_size: int) -> tuple[list[Item], str]:
    """The token is the path that the next page begins with."""
    page: list[Item] = []
    size, most = 0, fields.page_size(page_size)
    async with aclosing(items):
        async for item in items:
            if len(page) == most or size > limits.PAGE:
                return page, (item.raw_path or item.path.encode()).hex()
            page.append(item)
            size += item.ByteSize()
    return page, ""
