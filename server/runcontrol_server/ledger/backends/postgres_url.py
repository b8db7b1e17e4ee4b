"""Reads a PostgreSQL URL as libpq does. Each parameter has its effect, or is refused by name.

asyncpg knows only some of libpq's parameters. It ignores a few, and sends the rest to the server as
settings in the start-up message, which a pooler refuses or drops.
"""

import os
import re
import socket
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from runcontrol_server.contract.errors import StartupError

MALFORMED = "The PostgreSQL URL is malformed. Percent-encode any @ / ? or # in its password"

_CONNECT_SECONDS = 5
_FILES = {"sslrootcert", "sslcert", "sslkey", "sslcrl", "passfile"}
_FOR_DRIVER = _FILES | {
    "sslmode", "sslpassword", "sslnegotiation", "ssl_min_protocol_version", "ssl_max_protocol_version",
    "krbsrvname", "gsslib", "service",
}  # fmt: skip
_TCP_OPTIONS = {
    "keepalives_idle": socket.TCP_KEEPIDLE,
    "keepalives_interval": socket.TCP_KEEPINTVL,
    "keepalives_count": socket.TCP_KEEPCNT,
    "tcp_user_timeout": socket.TCP_USER_TIMEOUT,
}
# The driver has one way to do each of these, and the values are those which allow that way.
_FIXED = {
    "channel_binding": ("prefer", "disable"),
    "gssencmode": ("prefer", "disable"),
    "gssdelegation": ("0",),
    "sslcertmode": ("allow",),
    "sslcompression": ("0",),
    "sslsni": ("1",),
    "load_balance_hosts": ("disable",),
    "client_encoding": ("utf8", "utf-8", "auto"),
    # A ledger is written to, so a host that takes writes is chosen whichever of these is asked for.
    "target_session_attrs": ("read-write", "primary", "any"),
}
# These guard the connection itself, so it is too late to refuse them once the password has been sent.
_UNSUPPORTED = {"hostaddr", "require_auth", "requirepeer", "requiressl", "ssl", "sslcrldir"}


@dataclass
class PostgresUrl:
    # Words for the database that leave its password out.
    where: str
    # A URL for asyncpg for each host.
    hosts: list[str] = field(default_factory=list)
    # For each host. None is for ever.
    connect_seconds: float | None = _CONNECT_SECONDS
    application_name: str = "runcontrol"
    # The server's settings, which are made once a connection is open.
    settings: dict[str, str] = field(default_factory=dict)
    # What is left of `options` without those. Some providers' proxies find the database by it.
    startup_options: str = ""
    # Each has the arguments of `setsockopt`.
    socket_options: list[tuple[int, int, int]] = field(default_factory=list)


def refusal(name: str, problem: str) -> StartupError:
    return StartupError(f"The PostgreSQL URL's parameter {name!r} {problem}")


def parse(text: str) -> PostgresUrl:
    try:
        parts = urlsplit(text)
        # In libpq's URLs a plus sign is not a space, but it has been one here since the first release.
        given = dict(parse_qsl(parts.query, strict_parsing=True))
    except ValueError:
        raise StartupError(MALFORMED) from None
    # These would make a part of the password pass for the host, the port or the database.
    if parts.netloc.count("@") > 1 or "@" in (parts.path or parts.query) or parts.fragment:
        raise StartupError(MALFORMED)
    credentials, _, hosts = parts.netloc.rpartition("@")
    user, _, password = map(unquote, credentials.partition(":"))
    hosts = given.pop("host", unquote(hosts))
    database = given.pop("dbname", given.pop("database", unquote(parts.path[1:])))
    url = PostgresUrl(f"The database {database!r} at {hosts or 'the local socket'}")

    _check_fixed(given)
    for_driver = {"user": given.pop("user", user), "password": given.pop("password", password)}
    for_driver |= {name: given.pop(name) for name in _FOR_DRIVER & given.keys()} | {"dbname": database}
    _settle_certificates(for_driver)
    for host, port in _addresses(hosts, given.pop("port", "")):
        url.hosts.append(f"postgresql://?{urlencode(for_driver | {'host': host, 'port': port})}")

    url.connect_seconds = _take_number(given, "connect_timeout", _CONNECT_SECONDS) or None
    url.socket_options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, _take_number(given, "keepalives", 1))]
    for name, option in _TCP_OPTIONS.items():
        if value := _take_number(given, name, 0):
            url.socket_options.append((socket.IPPROTO_TCP, option, value))
    fallback_name = given.pop("fallback_application_name", url.application_name)
    url.settings, url.startup_options = _split_options(given.pop("options", ""))
    url.settings |= {name.lower(): value for name, value in given.items()}
    url.application_name = url.settings.pop("application_name", fallback_name)
    return url


def _check_fixed(given: dict[str, str]) -> None:
    if unsupported := _UNSUPPORTED & given.keys():
        raise refusal(min(unsupported), "is not supported")
    if given.get("channel_binding") == "require":
        raise refusal(
            "channel_binding",
            "cannot be 'require', since the driver has no channel binding. To be sure of the server, "
            "use sslmode=verify-full&sslrootcert=system in its place",
        )
    for name, allowed in _FIXED.items():
        if given.pop(name, allowed[0]).lower() not in allowed:
            raise refusal(name, f"can only be {' or '.join(map(repr, allowed))}")


def _settle_certificates(parameters: dict[str, str]) -> None:
    mode = parameters.get("sslmode") or os.environ.get("PGSSLMODE")
    if parameters.get("sslrootcert") == "system":
        if mode not in (None, "verify-full"):
            raise refusal("sslrootcert", "can be 'system' only with sslmode=verify-full")
        if not (bundle := ssl.get_default_verify_paths().cafile):
            raise refusal("sslrootcert", "is 'system', but the system has no file of root certificates")
        parameters |= {"sslmode": "verify-full", "sslrootcert": bundle}
    elif checks := {"sslrootcert", "sslcrl"} & parameters.keys():
        if mode in ("allow", "prefer"):
            raise refusal(min(checks), f"has no effect with sslmode={mode}. Use sslmode=verify-full")
        parameters["sslmode"] = mode or "verify-ca"
    for name in _FILES & parameters.keys():
        if not os.access(parameters[name], os.R_OK):
            raise refusal(name, f"names a file that cannot be read: {parameters[name]}")


def _addresses(hosts: str, ports: str) -> list[tuple[str, str]]:
    """A host can have a port of its own after a colon, which the parameter `port` overrides."""
    host_list, port_list = hosts.split(","), ports.split(",")
    if len(port_list) == 1:
        port_list *= len(host_list)
    if len(port_list) != len(host_list) or not re.fullmatch(r"[0-9,]*", ports):
        raise refusal("port", "must be one number, or one for each host")
    return list(zip(host_list, port_list, strict=True))


def _take_number(given: dict[str, str], name: str, default: int) -> int:
    text = given.pop(name, str(default))
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise refusal(name, "must be a whole number")
    return int(text)


def _split_options(options: str) -> tuple[dict[str, str], str]:
    """Gives the settings, which are `-c name=value` or `--name=value`, and the other words."""
    setting = re.compile(r"(?<!\S)(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\\\s])*)")
    settings = {
        name.lower().replace("-", "_"): re.sub(r"\\(.)", r"\1", value)
        for name, value in setting.findall(options)
    }
    return settings, setting.sub("", options).strip()
