"""Reads ADK's artifacts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from google.adk.artifacts import BaseArtifactService
from google.adk.artifacts.base_artifact_service import ArtifactVersion
from google.adk.artifacts.file_artifact_service import FileArtifactService
from google.adk.errors.input_validation_error import InputValidationError

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.adapters.adk.artifacts import stored_form
from runcontrol_server.adapters.adk.import_runs import nanoseconds
from runcontrol_server.commands.importing.locations import default_artifact_folders
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.rules import fields
from runcontrol_server.stored.v1 import stored_pb2 as stored


class _EarlyFiles(FileArtifactService):
    """Early releases had no folder for each app."""

    def _base_root(self, app_name: str, user_id: str) -> Path:
        return self.root_dir / "users" / super()._base_root(app_name, user_id).name


@dataclass(slots=True)
class Artifact:
    service: BaseArtifactService
    # The arguments by which the service knows it.
    which: dict[str, Any]
    # Oldest first.
    versions: list[ArtifactVersion]

    async def item(self, version: ArtifactVersion) -> stored.FinishedItem:
        """ADK's rewind takes an artifact away with a version that has no content."""
        name = self.which["filename"]
        part = await self.service.load_artifact(**self.which, version=version.version)
        if part is None:
            return stored.FinishedItem(deleted_artifact=name)
        data, media_type, metadata = stored_form(part, version.custom_metadata or None)
        fields.name("an artifact's media type", media_type, limits.MEDIA_TYPE)
        if len(data) > limits.BLOB:
            raise ValueError(f"its artifact {name!r} is over {limits.BLOB // limits.MIB} MiB")
        file = pb.File(name=name, media_type=media_type, data=data)
        artifact = stored.FinishedArtifact(
            file=file, version=version.version, metadata_json=jsontext.dumps(metadata)
        )
        return stored.FinishedItem(time=nanoseconds(version.create_time), artifact=artifact)


class Artifacts:
    def __init__(self, uri: str | None, default_folders: list[Path]) -> None:
        self._home: Path | None = None
        self._services: list[BaseArtifactService] = []
        self._folders = default_folders
        if uri and uri.startswith("gs://"):
            self._services, self._folders = [_bucket(uri)], []
        elif uri:
            self._home, self._folders = _folder(uri), []

    def _services_of(self, app: str) -> list[BaseArtifactService]:
        folders = self._folders
        if home := self._home:
            folders = [*default_artifact_folders(home / app.replace(".", "/"), home), home]
        layouts = ("apps", FileArtifactService), ("users", _EarlyFiles)
        # A service makes its folder if there is none.
        return self._services + [
            kind(folder) for folder in folders for top, kind in layouts if (folder / top).is_dir()
        ]

    async def of(self, app: str, user: str, session_id: str | None) -> dict[str, Artifact]:
        """A session's own, or without a session the user's."""
        found: dict[str, Artifact] = {}
        where = {"app_name": app, "user_id": user, "session_id": session_id}
        for service in self._services_of(app):
            try:
                names = await service.list_artifact_keys(app_name=app, user_id=user, session_id=session_id)
            except InputValidationError:
                # The service would not have saved under such an id either.
                continue
            for name in names:
                if name not in found and name.startswith("user:") == (session_id is None):
                    fields.name("an artifact's name", name)
                    which: dict[str, Any] = {**where, "filename": name}
                    versions = await service.list_artifact_versions(**which)
                    found[name] = Artifact(service, which, sorted(versions, key=lambda each: each.version))
        fields.count("its list of artifacts", found, limits.ARTIFACTS)
        return found


def _folder(uri: str) -> Path:
    parts = urlsplit(uri)
    if "://" in uri and (parts.scheme != "file" or parts.netloc not in ("", "localhost")):
        raise StartupError("Artifacts can be imported from a folder, a file:/// URI or a gs:// bucket")
    folder = Path(unquote(parts.path) if "://" in uri else uri).expanduser()
    if not folder.is_dir():
        raise StartupError(f"There is no folder {folder}")
    marks = "apps/*/users", "users/*/sessions", "users/*/artifacts", "**/.adk/artifacts"
    if any(folder.iterdir()) and not any(any(folder.glob(mark)) for mark in marks):
        raise StartupError(f"{folder} has none of ADK's artifacts")
    return folder


def _bucket(uri: str) -> BaseArtifactService:
    from google.adk.artifacts.gcs_artifact_service import GcsArtifactService
    from google.auth.exceptions import GoogleAuthError

    try:
        return GcsArtifactService(urlsplit(uri).netloc)
    except ImportError:
        raise StartupError("A gs:// bucket needs its client: pip install google-cloud-storage") from None
    except GoogleAuthError as error:
        raise StartupError(f"{uri} cannot be read: {error}") from None
