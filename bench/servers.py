"""Starts each server, with its default settings, on loopback and a fresh database."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from runcontrol_server.testing import Server
from tests.harness import ROOT, eventually, free_port
from tests.providers.server import env as provider_env

BENCH = ROOT / "bench"
PLAIN = f"{BENCH}/agents/plain.py:streamer"
ADK_AGENTS = BENCH / "agents" / "adk"
# Each framework's file, and the client in `bench.alone` that runs it without a server.
_FRAMEWORKS = {
    "ADK": ("adk", "AdkAlone"),
    "LangGraph": ("langgraph", "LangGraphAlone"),
    "Pydantic AI": ("pydantic_ai", "PydanticAiAlone"),
    "OpenAI Agents": ("openai_agents", "OpenAiAgentsAlone"),
    "Agent Framework": ("agent_framework", "AgentFrameworkAlone"),
}
REAL = {name: f"{BENCH}/agents/real/on_{file}.py:agent" for name, (file, _) in _FRAMEWORKS.items()}
# No server may call out, or look for cloud credentials.
QUIET = {"NO_GCE_CHECK": "true", "LANGSMITH_TRACING": "false", "PYTHONPATH": str(ROOT)}


@dataclass
class Running:
    client: str
    python: str
    address: str
    pid: int
    # What the client's process needs.
    env: dict[str, str] = field(default_factory=dict)


@contextmanager
def provider():
    """It answers with a tool call and then with text, which it holds open if the user has said "hang"."""
    command = [sys.executable, "-m", "tests.providers", "--chunks", "12", "--hold", "hang"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def default_server(*arguments, db="", env=None):
    """An empty variable undoes the smaller pool that `Server` gives to tests."""
    return Server(*arguments, db=db, env={"RUNCONTROL_WORKERS": "", **QUIET, **(env or {})})


@contextmanager
def runcontrol(target, url, isolation, db=""):
    with default_server(target, "--isolation", isolation, db=db, env=provider_env(url)) as server:
        yield Running("RunControl", sys.executable, server.address, server.process.pid)


@contextmanager
def runcontrol_as_adk(app, url, isolation):
    options = "--isolation", isolation, "--http", "127.0.0.1:0"
    with default_server(ADK_AGENTS / app, *options, env=provider_env(url)) as server:
        yield Running(
            "Adk", sys.executable, f"{server.http.removeprefix('http://')}/{app}", server.process.pid
        )


def alone(framework, url):
    return nullcontext(Running(_FRAMEWORKS[framework][1], sys.executable, "", 0, provider_env(url)))


@cache
def environment(peer, python):
    """Installs a peer from PyPI into an environment of its own."""
    folder, uv = ROOT / ".cache" / "peers" / peer, ROOT / ".venv-uv" / "bin" / "uv"
    if not folder.exists():
        subprocess.run([uv, "venv", "-q", "--python", python, folder], check=True)
    pins = BENCH / "peers" / f"{peer}.txt"
    subprocess.run(
        [uv, "pip", "install", "-q", "--compile-bytecode", "--python", folder, "-r", pins], check=True
    )
    return folder / "bin"


@contextmanager
def _peer(client, programs, port, command, **env):
    def listening():
        assert process.poll() is None, f"{client} did not start"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = [str(word) for word in command]
    with subprocess.Popen(
        command, cwd=BENCH / "peers", env={**os.environ, **QUIET, **env}, stdout=subprocess.DEVNULL
    ) as process:
        try:
            eventually(listening, 120)
            yield Running(client, str(programs / "python"), f"127.0.0.1:{port}", process.pid)
        finally:
            process.kill()


@contextmanager
def adk(app, url, agents=ADK_AGENTS, **env):
    programs, port = environment("adk", sys.executable), free_port()
    with tempfile.TemporaryDirectory() as folder:
        stores = (
            "--session_service_uri",
            f"sqlite:///{Path(folder, 'adk.db')}",
            "--artifact_service_uri",
            "memory://",
        )
        options = "--host", "127.0.0.1", "--port", port, "--no-reload", "--log_level", "error", *stores
        command = programs / "adk", "api_server", *options, agents
        env |= provider_env(url)
        with _peer("Adk", programs, port, command, PYTHONWARNINGS="ignore", **env) as running:
            running.address += f"/{app}"
            yield running


def aegra(url, db):
    # Aegra needs Python 3.12 or later.
    programs, port = environment("aegra", ">=3.12"), free_port()
    options = "--host", "127.0.0.1", "--port", port, "--log-level", "error"
    settings = {
        "AUTH_TYPE": "noop",
        "REDIS_BROKER_ENABLED": "false",
        "CRON_ENABLED": "false",
        "LOG_LEVEL": "ERROR",
    }
    return _peer(
        "Aegra",
        programs,
        port,
        [programs / "uvicorn", "aegra_api.main:app", *options],
        DATABASE_URL=db,
        **settings,
        **provider_env(url),
    )


def dbos(url, db):
    python = environment("dbos", sys.executable) / "python"
    return nullcontext(Running("Dbos", str(python), db, 0, provider_env(url)))


def a2a():
    programs, port = environment("a2a", sys.executable), free_port()
    return _peer("A2a", programs, port, [programs / "python", "a2a_server.py", f"127.0.0.1:{port}"])
