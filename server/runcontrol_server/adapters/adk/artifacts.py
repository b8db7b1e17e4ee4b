"""ADK's artifact service on a run's artifacts."""

from typing import Any

from google.adk.artifacts.base_artifact_service import ArtifactVersion, BaseArtifactService, ensure_part
from google.genai import types

from runcontrol_server.adapters.adk.credentials import jsonable
from runcontrol_server.adapters.adk.sessions import only_this_session
from runcontrol_server.adapters.common.adk_rest import artifact_form, artifact_notes
from runcontrol_server.agent import Artifact, Run, adk_id


def _version(artifact: Artifact) -> ArtifactVersion:
    return ArtifactVersion(
        version=artifact.version,
        canonical_uri=f"runcontrol://blobs/{artifact.blob.id}",
        custom_metadata=artifact_notes(artifact.metadata).get("custom") or {},
        create_time=artifact.create_time,
        mime_type=artifact_notes(artifact.metadata).get("mime_type", artifact.blob.media_type),
    )


def stored_form(part: types.Part, custom_metadata: dict[str, Any] | None) -> tuple[bytes, str, Any]:
    """An artifact's content, media type and metadata."""
    return artifact_form(part, jsonable(custom_metadata))


class Artifacts(BaseArtifactService):
    def __init__(self, run: Run) -> None:
        self._run = run

    async def save_artifact(
        self,
        *,
        filename: str,
        artifact: types.Part | dict[str, Any],
        custom_metadata: dict[str, Any] | None = None,
        **where: Any,
    ) -> int:
        self._check(where)
        return self._run.artifacts.save(
            filename, *stored_form(ensure_part(artifact), custom_metadata)
        ).version

    async def load_artifact(
        self, *, filename: str, version: int | None = None, **where: Any
    ) -> types.Part | None:
        if not (artifact := await self._find(filename, version, where)):
            return None
        data, notes = await self._run.read_blob(artifact.blob), artifact_notes(artifact.metadata)
        if notes.get("form") == "text":
            return types.Part(text=data.decode())
        if notes.get("form") == "part":
            return types.Part.model_validate_json(data)
        file = types.Blob(
            data=data, mime_type=artifact.blob.media_type, display_name=notes.get("display_name")
        )
        return types.Part(inline_data=file)

    async def list_artifact_keys(self, **where: Any) -> list[str]:
        self._check(where)
        return [
            name
            for name in self._run.artifacts.names()
            if where.get("session_id") or name.startswith("user:")
        ]

    async def delete_artifact(self, *, filename: str, **where: Any) -> None:
        self._check(where)
        self._run.artifacts.delete(filename)

    async def list_versions(self, **which: Any) -> list[int]:
        return [found.version for found in await self.list_artifact_versions(**which)]

    async def list_artifact_versions(self, *, filename: str, **where: Any) -> list[ArtifactVersion]:
        self._check(where)
        return [_version(artifact) for artifact in await self._run.artifacts.versions(filename)]

    async def get_artifact_version(
        self, *, filename: str, version: int | None = None, **where: Any
    ) -> ArtifactVersion | None:
        artifact = await self._find(filename, version, where)
        return _version(artifact) if artifact else None

    async def _find(self, name: str, version: int | None, where: dict[str, Any]) -> Artifact | None:
        self._check(where)
        latest = self._run.artifacts.latest(name)
        if latest is None or version in (None, latest.version):
            return latest
        return next((old for old in await self._run.artifacts.versions(name) if old.version == version), None)

    def _check(self, where: dict[str, Any]) -> None:
        run = self._run
        if where.get("session_id") not in (
            None,
            run.session_id,
            adk_id(run.agent, run.user_id, run.session_id),
        ):
            only_this_session()
