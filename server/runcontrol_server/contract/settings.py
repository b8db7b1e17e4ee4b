"""What the operator chooses when starting a server."""

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Listen:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """A port alone means this machine only."""
        host, _, port = text.strip().lower().rpartition(":")
        if not re.fullmatch(r"\[[^][/]+\]|[^][/\s]*", host) or not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def host_name(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z0-9._-]+", text.lower()):
        raise ValueError(f"{text!r} is not a host's name without a port, or *")
    return text.lower()


def origin(text: str) -> str:
    """In the form that a browser sends."""
    match = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]+)?/?", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not SCHEME://HOST[:PORT]")
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{'' if (scheme, port) in (('http', ':80'), ('https', ':443')) else port}"


def http_url(text: str) -> str:
    if text and not re.fullmatch(r"https?://[^\s/]+\S*", text):
        raise ValueError(f"{text!r} is not an http:// or https:// URL")
    return text


def claim_rule(text: str) -> tuple[str, str]:
    claim, _, value = (part.strip() for part in text.partition("="))
    if not (claim and value):
        raise ValueError(f"{text!r} is not CLAIM=VALUE")
    return claim, value


@dataclass(frozen=True)
class Settings:
    """Each field is an option of `runcontrol serve`, which has the defaults and the help."""

    targets: tuple[str, ...]
    listen: Listen
    http: Listen | None
    allow_host: tuple[str, ...]
    allow_origin: tuple[str, ...]
    trust_network: bool
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    auth_file: Path | None
    jwks: str
    jwt_issuer: str
    jwt_audience: str
    jwt_tenant_claim: str
    jwt_user_claim: str
    jwt_write_scope: str
    jwt_writer: tuple[tuple[str, str], ...]
    jwt_reader: tuple[tuple[str, str], ...]
    health: Listen | None
    metrics: Listen | None
    otlp_endpoint: str
    log_format: str
    log_level: str
    log_content: bool
    db: str
    reload: bool
    workers: int
    max_workers: int | None
    max_run_memory: int | None
    session_idle: float
    isolation: str
    timeout: float
    max_tokens: int
    max_tool_calls: int
    max_cost_usd: float
    price: tuple[tuple[str, tuple[float, float]], ...]
    streaming: str
    user_setting: tuple[str, ...]
    user_history: bool
    max_active_runs: int
    max_tenant_runs: int | None
    max_queue: int
    max_in_flight: int
    undo_timeout: float
    drain: float
    heartbeat: float
    keep_endings: float
    webhook: str
    webhook_secret_file: Path | None
    adk_memory: str
    adk_auto_create_session: bool
    workspaces: Path | None
    workspace_template: Path | None
    workspace_ignore: tuple[str, ...]
    max_workspace_files: int
    max_workspace_size: int

    @property
    def is_local_and_open(self) -> bool:
        """Whether only this machine can call the server, and needs no credential."""
        is_local = all(address.is_loopback for address in (self.listen, self.http) if address)
        return is_local and not (self.auth_file or self.jwks or self.tls_client_ca)
