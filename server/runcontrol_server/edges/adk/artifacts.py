"""The routes of artifacts. They are stored as the adapter's artifact service stores them."""

import codecs
from base64 import urlsafe_b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any
from uuid import uuid4

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.adapters.common.adk_rest import artifact_form, artifact_notes
from runcontrol_server.contract import jsontext
from runcontrol_server.edges.adk import bodies, sessions, wire
from runcontrol_server.edges.adk.replies import Problem
from runcontrol_server.edges.adk.request import ARTIFACT_RUN, Request
from runcontrol_server.stored.v1 import stored_pb2 as stored


def _notes(artifact: stored.Artifact) -> dict[str, Any]:
    return artifact_notes(jsontext.loads(artifact.metadata_json))


def _described(artifact: stored.Artifact) -> dict[str, Any]:
    notes = _notes(artifact)
    # A part that only points to a file is stored as JSON.
    media_type = notes.get("mime_type", artifact.blob.media_type)
    return {
        "version": artifact.version,
        "canonicalUri": f"runcontrol://blobs/{artifact.blob.blob_id}",
        "customMetadata": notes.get("custom") or {},
        "createTime": artifact.create_time,
        **({"mimeType": media_type} if media_type else {}),
    }


async def _place(request: Request) -> pb.Session:
    """As in ADK, the path of a session that does not exist still leads to its user's artifacts."""
    return await request.find_stored() or pb.Session(agent=request.app, user_id=request.user)


async def _versions(request: Request, session: pb.Session) -> list[stored.Artifact]:
    return await request.service.artifact_versions(session, request.artifact, request.caller)


async def _chosen(request: Request, session: pb.Session) -> stored.Artifact | None:
    try:
        number = None if request.version == "latest" else int(request.version)
    except ValueError:
        raise Problem(422, "Invalid version ID") from None
    versions = reversed(await _versions(request, session))
    return next((artifact for artifact in versions if number in (None, artifact.version)), None)


async def list_names(request: Request) -> None:
    await request.reply.write_json(
        await request.service.artifact_names(await _place(request), request.caller)
    )


async def list_versions(request: Request) -> None:
    await request.reply.write_json([each.version for each in await _versions(request, await _place(request))])


async def describe_versions(request: Request) -> None:
    versions = await _versions(request, await _place(request))
    await request.reply.write_json([_described(each) for each in versions])


async def describe(request: Request) -> None:
    if not (artifact := await _chosen(request, await _place(request))):
        raise Problem(404, "Artifact version not found")
    await request.reply.write_json(_described(artifact))


async def load_by_query(request: Request) -> None:
    given = request.query.get("version")
    try:
        request.version = "latest" if given is None else str(int(given))
    except ValueError:
        message = "Input should be a valid integer, unable to parse string as an integer"
        raise bodies.unprocessable("int_parsing", ["query", "version"], message, input=given) from None
    await load(request)


async def load(request: Request) -> None:
    session, reply = await _place(request), request.reply
    if not (artifact := await _chosen(request, session)):
        raise Problem(404, "Artifact not found")
    notes = _notes(artifact)
    async with aclosing(request.service.read_artifact(session, artifact, request.caller)) as pieces:
        if notes.get("form") == "part":
            await request.caller.call.transcript.hold(3 * artifact.blob.size)
            part = msgspec.json.decode(b"".join([piece async for piece in pieces]))
            await reply.write_json(wire.in_camel_case(part))
        elif notes.get("form") == "text":
            await reply.write(b'{"text":"')
            decoder = codecs.getincrementaldecoder("utf-8")()
            async for piece in pieces:
                await reply.write(msgspec.json.encode(decoder.decode(piece))[1:-1])
            await reply.write(b'"}')
        else:
            named = {"displayName": name} if (name := notes.get("display_name")) else {}
            fields = msgspec.json.encode({"mimeType": artifact.blob.media_type, **named})
            await reply.write(b'{"inlineData":' + fields[:-1] + b',"data":"')
            async for piece in _in_base64(pieces):
                await reply.write(piece)
            await reply.write(b'"}}')


async def _in_base64(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    rest = b""
    async for piece in pieces:
        rest += piece
        whole = len(rest) // 3 * 3
        yield urlsafe_b64encode(rest[:whole])
        rest = rest[whole:]
    yield urlsafe_b64encode(rest)


async def save(request: Request) -> None:
    body = await request.body(bodies.SaveArtifact)
    part = body.artifact
    if not (part.inline_data or part.text is not None or part.file_data):
        raise Problem(400, "Not supported artifact type.")
    data, media_type, metadata = artifact_form(part, body.custom_metadata)
    # The run's id finds the version again, even if another request has saved a later one by then.
    run_id, request.artifact = f"{ARTIFACT_RUN}{uuid4()}", body.filename
    change = stored.FinishedRun(run=pb.Run(run_id=run_id))
    change.items.add().artifact.CopyFrom(
        stored.FinishedArtifact(
            file=pb.File(name=body.filename, media_type=media_type, data=data),
            metadata_json=jsontext.dumps({**metadata, "run_id": run_id}),
        )
    )
    session = await sessions.holder_of_artifacts(request)
    await request.append(session, change)
    for artifact in reversed(await _versions(request, session)):
        if run_id in artifact.metadata_json:
            return await request.reply.write_json(_described(artifact))
    raise Problem(409, "The artifact was deleted as soon as it was saved")


async def delete(request: Request) -> None:
    request.caller.must_write()
    if await _versions(request, await _place(request)):
        change = stored.FinishedRun(run=pb.Run(run_id=f"{ARTIFACT_RUN}{uuid4()}"))
        change.items.add(deleted_artifact=request.artifact)
        await request.append(await sessions.holder_of_artifacts(request), change)
    await request.reply.write_json(None)
