"""What ADK itself makes of a store. It runs in a process that has none of the adapter's patches."""

import asyncio
import os
from importlib import import_module
from pathlib import Path

# The model's client keeps its connections, so every call uses the same event loop.
_loop = asyncio.Runner()


def prepare(env):
    os.environ.update(env)


def call(name, *arguments):
    try:
        return _loop.run(globals()[name](*arguments))
    except Exception as error:
        # Many errors cannot be unpickled, which would leave the test waiting for ever.
        raise RuntimeError(f"ADK raised {error!r}") from error


def _runner(uri, app="shop"):
    from google.adk.artifacts.file_artifact_service import FileArtifactService
    from google.adk.cli.utils.service_factory import create_session_service_from_options
    from google.adk.runners import Runner

    root_agent = import_module(f"tests.importing.apps.{app}.agent").root_agent
    sessions = create_session_service_from_options(base_dir=".", session_service_uri=uri)
    is_file = uri.startswith("sqlite:")
    files = (
        FileArtifactService(Path(uri.removeprefix("sqlite:///")).parent / "artifacts") if is_file else None
    )
    return Runner(app_name=app, agent=root_agent, session_service=sessions, artifact_service=files)


async def sessions(uri):
    """Each session's state and the JSON of its events, by user and id."""
    service, found = _runner(uri).session_service, {}
    for listed in (await service.list_sessions(app_name="shop")).sessions:
        session = await service.get_session(app_name="shop", user_id=listed.user_id, session_id=listed.id)
        events = [event.model_dump(mode="json", exclude_none=True, by_alias=True) for event in session.events]
        found[session.user_id, session.id] = session.state, events
    await service.close()
    return found


async def talk(uri, user, id, steps, app="shop"):
    """A step is the name of one of `Talk`'s methods, with its arguments."""
    from tests.importing.conversations import Talk

    runner = _runner(uri, app)
    talk = Talk(runner, user, id)
    for name, *arguments in steps:
        options = arguments.pop() if isinstance(arguments[-1], dict) and name != "answer" else {}
        if name in ("answer", "rewind"):
            events = (await runner.session_service.get_session(app_name=app, **talk.where)).events
            arguments = [events, *arguments] if name == "answer" else [events[arguments[0] :]]
        await getattr(talk, name)(*arguments, **options)
    await runner.session_service.close()
