"""Turns a new process into a template, by loading all that its workers can share."""

import asyncio
import importlib
import os
import sys

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.agent import Agent
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.telemetry.libraries import is_library
from runcontrol_server.worker import lessons, targets, wire
from runcontrol_server.worker.loading import Loader
from runcontrol_server.worker.template import hazards, sources, warming


def prepare(recipe: wire.Recipe, loader: Loader, loop: asyncio.AbstractEventLoop) -> wire.Prepared:
    """Raises a StartupError that has a line for each agent that is broken."""
    sources.use(recipe.sources)
    known_modules, known_folders = set(sys.modules), set(sys.path)
    found, unshareable, problems = hazards.find(loop), {}, []
    for target in targets.parse_all(recipe.config.targets):
        if target.label in recipe.postponed:
            loader.postponed.append(target)
            continue
        earlier_modules = set(sys.modules)
        problems += loader.load(target)
        own = [
            name for name, file in lessons.files_of_modules(earlier_modules).items() if not is_library(file)
        ]
        if new := ((now := hazards.find(loop)) - found) | hazards.find_in_globals(own):
            unshareable[target.label] = " and ".join(sorted(new)[:3])
        found = now
    if problems:
        raise StartupError("\n".join(problems))
    if recipe.postponed and not unshareable:
        _import_libraries(recipe, loop)
    if loader.modules or recipe.adapters:
        # A framework's agent reports its usage.
        importlib.import_module("runcontrol_server.worker.prices")
    if recipe.config.options["workspaces"]:
        importlib.import_module("runcontrol_server.worker.visits")
    imported = lessons.files_of_modules(besides=known_modules)
    remembered = recipe.sources or sources.remember(
        (file for file in imported.values() if not is_library(file)), set(sys.path) - known_folders
    )
    if not recipe.sources:
        sources.use(remembered)
    return wire.Prepared(
        agents=[_describe(name, agent) for name, agent in loader.agents.items()],
        unshareable=unshareable,
        adapters=loader.modules,
        libraries=[name for name, file in imported.items() if is_library(file)],
        environment=dict(os.environb),
        sources=remembered,
    )


def _import_libraries(recipe: wire.Recipe, loop: asyncio.AbstractEventLoop) -> None:
    """Spares the workers most of the import that they have to do for themselves."""
    # An agent's module may set variables that a library reads as it is imported.
    original = dict(os.environb)
    os.environb.update(recipe.environment)
    for adapter in recipe.adapters:
        importlib.import_module(adapter)
    warming.import_what_is_safe(recipe.libraries, loop)
    for name in recipe.environment:
        del os.environb[name]
    os.environb.update(original)


def _describe(name: str, agent: Agent) -> bytes:
    return api.Agent(
        can_continue=agent.can_continue,
        can_go_live=agent.live is not None,
        takes_history=agent.takes_history,
        name=name,
        description=agent.description,
        framework=agent.framework,
        client_tools=agent.client_tools,
        default_streaming=api.STREAMING_MESSAGES if agent.checks_replies else api.STREAMING_TOKENS,
    ).SerializeToString()
