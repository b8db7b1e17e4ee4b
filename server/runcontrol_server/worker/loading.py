"""Imports the agents, and finds the adapter for each."""

import asyncio
import inspect
import sys
import traceback
from importlib.metadata import EntryPoint, entry_points
from operator import attrgetter
from pathlib import Path
from typing import Any

from runcontrol_server.adapters import plain
from runcontrol_server.agent import Agent, AgentError, import_source
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.telemetry.libraries import is_library
from runcontrol_server.worker import lessons, namesakes, targets


class Loader:
    def __init__(self, options: dict[str, str], loop: asyncio.AbstractEventLoop) -> None:
        self.agents: dict[str, Agent] = {}
        # The adapters in use.
        self.modules: list[str] = []
        # What the template has left for each worker to load.
        self.postponed: list[targets.Target] = []
        self._options = options
        self._adapters = entry_points(group="runcontrol.adapters")
        # What an async factory opens belongs to its loop.
        self._loop = loop
        # What the targets so far have put on `sys.path`.
        self._folders: set[Path] = set()

    def load(self, target: targets.Target) -> list[str]:
        """Gives a line for each of its agents that is broken."""
        if isinstance(target.found, targets.Unusable):
            return [target.found.problem]
        # An earlier module may have run and closed a loop of its own.
        asyncio.set_event_loop(self._loop)
        earlier_modules, earlier_path = set(sys.modules), set(sys.path)
        problems = []
        try:
            self._add(self._load(target.found))
        except (Exception, SystemExit) as error:
            problems = self._explain(error)
        if self._folders:
            problems += namesakes.find(lessons.files_of_modules(earlier_modules), self._folders)
        self._folders |= {Path(folder).resolve() for folder in set(sys.path) - earlier_path}
        return [f"{target.label}: {problem}" for problem in problems]

    def _add(self, agents: dict[str, Agent]) -> None:
        for name, agent in agents.items():
            if name in self.agents:
                raise StartupError(f"Two agents are named {name!r}. Give one another name: NAME=TARGET")
            self.agents[name] = agent

    def _load(self, found: targets.Attribute | targets.Folder) -> dict[str, Agent]:
        if isinstance(found, targets.Attribute):
            module = import_source(found.source)
            try:
                value = attrgetter(found.attribute)(module)
            except AttributeError:
                raise StartupError(f"{found.source} has no attribute {found.attribute!r}") from None
            return {found.name: self._adapt(value)}
        agents: dict[str, Agent] = self._open(found.loader)(found.path, self._options)
        if found.name and len(agents) > 1:
            raise StartupError("it holds several agents, so it cannot be given one name")
        return {found.name or name: agent for name, agent in agents.items()}

    def _adapt(self, value: Any) -> Agent:
        if agent := self._of_framework(value):
            return agent
        subject = f"a {type(value).__name__} is"
        if _is_factory(value):
            value = value()
            if inspect.isawaitable(value):
                value = self._loop.run_until_complete(value)
            if agent := self._of_framework(value):
                return agent
            subject = (
                f"it takes no run, so it was called as a factory. The {type(value).__name__} that it gave is"
            )
        if not _accepts(value, "run"):
            raise StartupError(
                f"{subject} neither a function of one argument, the run, "
                "nor an agent of a framework that has an adapter"
            )
        return plain.adapt(value)

    def _of_framework(self, value: Any) -> Agent | None:
        if isinstance(value, Agent):
            return value
        modules = ["langgraph"] if _builds_graph(value) else [kind.__module__ for kind in type(value).__mro__]
        for entry in self._adapters:
            if any(f"{module}.".startswith(f"{entry.name}.") for module in modules):
                agent: Agent | None = self._open(entry)(value, self._options)
                if agent:
                    return agent
        return None

    def _open(self, entry: EntryPoint) -> Any:
        try:
            function = entry.load()
        except ModuleNotFoundError as error:
            raise StartupError(f"{error}{_install_hint(entry)}") from None
        except ImportError as error:
            raise StartupError(
                f"the installed {entry.name} does not fit its adapter: {error}{_install_hint(entry)}"
            ) from None
        self.modules.append(entry.module)
        return function

    def _explain(self, error: BaseException) -> list[str]:
        """A folder's loader raises a group if several of its agents are broken."""
        if isinstance(error, BaseExceptionGroup):
            return [problem for member in error.exceptions for problem in self._explain(member)]
        if isinstance(error, AgentError | StartupError):
            return [str(error)]
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).is_file()
        ]
        own = [
            frame
            for frame in frames
            if not is_library(frame.filename) and "runcontrol_server" not in frame.filename
        ]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
        hints = [_install_hint(entry) for entry in self._adapters if missing and entry.name == missing]
        return [f"{type(error).__name__}{where}: {error}{''.join(hints)}"]


def _accepts(function: Any, *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _builds_graph(value: Any) -> bool:
    """LangGraph's factories take an argument, as a plain agent does, so its name or type tells them apart."""
    if not inspect.isfunction(value) or "langgraph" not in sys.modules:
        return False
    return any(
        (parameter.name == "config" and parameter.default is parameter.empty)
        or any(kind in str(parameter.annotation) for kind in ("RunnableConfig", "ServerRuntime"))
        for parameter in inspect.signature(value).parameters.values()
    )


def _is_factory(value: Any) -> bool:
    """A function with an optional `run`, or a decorator's `*args`, needs no argument but is an agent."""
    if not _accepts(value):
        return False
    first = next(iter(inspect.signature(value).parameters.values()), None)
    return first is None or not (first.name == "run" or first.kind is first.VAR_POSITIONAL)


def _install_hint(entry: EntryPoint) -> str:
    if not entry.extras or not entry.dist:
        return ""
    return f". Install it with: pip install '{entry.dist.name}[{entry.extras[0]}]'"
