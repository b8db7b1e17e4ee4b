"""Imports the agents, and finds the adapter for each."""

import inspect
import traceback
from importlib.metadata import EntryPoint, entry_points
from operator import attrgetter
from pathlib import Path
from typing import Any

from runcontrol_server.adapters import plain
from runcontrol_server.agent import Agent, AgentError, import_source
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.telemetry.libraries import is_library
from runcontrol_server.worker import authorship, targets


class Loader:
    def __init__(self, options: dict[str, str]) -> None:
        self.agents: dict[str, Agent] = {}
        # The adapters in use, for the fork server to import ahead of later workers.
        self.modules: list[str] = []
        self._options = options
        self._adapters = entry_points(group="runcontrol.adapters")

    def load(self, target: str) -> None:
        for found in targets.parse(target):
            try:
                agents = self._load(found)
            except (AgentError, StartupError) as error:
                raise StartupError(f"TARGET {target!r}: {error}") from None
            except (Exception, SystemExit) as error:
                raise StartupError(f"TARGET {target!r}: {self._explain(error)}") from None
            for name, agent in agents.items():
                if name in self.agents:
                    raise StartupError(f"Two agents are named {name!r}. Give one another name: NAME=TARGET")
                self.agents[name] = agent

    def _load(self, found: targets.Attribute | targets.Folder) -> dict[str, Agent]:
        if isinstance(found, targets.Attribute):
            module = import_source(found.source)
            authorship.claim(module)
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
        if isinstance(value, Agent):
            return value
        for entry in self._adapters:
            if any(f"{kind.__module__}.".startswith(f"{entry.name}.") for kind in type(value).__mro__):
                agent: Agent | None = self._open(entry)(value, self._options)
                if agent:
                    return agent
        try:
            inspect.signature(value).bind("run")
        except (TypeError, ValueError):
            raise StartupError(
                f"a {type(value).__name__} is neither a function of one argument, the run, "
                "nor an agent of a framework that has an adapter"
            ) from None
        return plain.adapt(value)

    def _open(self, entry: EntryPoint) -> Any:
        try:
            function = entry.load()
        except ModuleNotFoundError as error:
            raise StartupError(f"{error}{_install_hint(entry)}") from None
        self.modules.append(entry.module)
        return function

    def _explain(self, error: BaseException) -> str:
        frames = [it for it in traceback.extract_tb(error.__traceback__) if Path(it.filename).is_file()]
        own = [it for it in frames if not is_library(it.filename) and "runcontrol_server" not in it.filename]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
        hints = [_install_hint(entry) for entry in self._adapters if missing and entry.name == missing]
        return f"{type(error).__name__}{where}: {error}{''.join(hints)}"


def _install_hint(entry: EntryPoint) -> str:
    if not entry.extras or not entry.dist:
        return ""
    return f". Install it with: pip install '{entry.dist.name}[{entry.extras[0]}]'"
