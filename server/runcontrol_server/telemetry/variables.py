"""Reads and checks the standard OTEL_* variables, without importing OpenTelemetry.

Its SDK replaces most values that it cannot use with a default, which would send spans where, or as often
as, the operator did not mean. So they are checked here, once, when the server starts.
"""

import logging
import os
import re
from math import inf
from urllib.parse import urlsplit

from runcontrol_server.contract.errors import StartupError

log = logging.getLogger("runcontrol")

# A destination that begins with this is reached by gRPC. The protocol travels to the workers in the URL,
# since an agent's .env file can change their variables.
GRPC = "grpc+"

_SAMPLERS = "always_on", "always_off", "traceidratio"
_COUNTS = (
    "OTEL_BSP_SCHEDULE_DELAY",
    "OTEL_BSP_EXPORT_TIMEOUT",
    "OTEL_BSP_MAX_QUEUE_SIZE",
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE",
)
_HEADER = re.compile(r"\s*[\w!#$%&'*+.^`|~-]+\s*=[ -~]*", re.ASCII)
_ATTRIBUTE = re.compile(r"\s*[^=\s][^=]*=.*")


def destination(option: str) -> str:
    """The whole URL to send spans to, or nothing if tracing is off. `option` is --otlp-endpoint."""
    # The specification counts an empty variable as unset, but parts of the SDK fail on one.
    for name in [name for name in os.environ if name.startswith("OTEL_") and not _value(name)]:
        del os.environ[name]
    if _choice("OTEL_SDK_DISABLED", "false", "true") == "true":
        return _turned_off("OTEL_SDK_DISABLED", option)
    if _choice("OTEL_TRACES_EXPORTER", "otlp", "none") == "none":
        return _turned_off("OTEL_TRACES_EXPORTER", option)
    if not (option or exporter_setting("ENDPOINT") or _value("OTEL_TRACES_EXPORTER")):
        return ""
    by_grpc = _choice(_exporter_variable("PROTOCOL"), "http/protobuf", "grpc") == "grpc"
    _choice(_exporter_variable("COMPRESSION"), "none", "gzip", *(() if by_grpc else ("deflate",)))
    _check_the_rest()
    return GRPC + _grpc_url(option) if by_grpc else _http_url(option)


def exporter_setting(setting: str) -> str:
    return _value(_exporter_variable(setting))


def _exporter_variable(setting: str) -> str:
    """The name of the variable that decides: the one for traces if it is set, or else the general one."""
    for_traces = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    return for_traces if _value(for_traces) else f"OTEL_EXPORTER_OTLP_{setting}"


def _turned_off(name: str, option: str) -> str:
    if option:
        log.info("No spans are sent to --otlp-endpoint, since %s is %s", name, _value(name))
    return ""


def _http_url(option: str) -> str:
    name = _exporter_variable("ENDPOINT")
    url = option or _checked_url(name, _value(name) or "http://localhost:4318")
    if not option and "_TRACES_" in name:
        return url
    return f"{url.rstrip('/').removesuffix('/v1/traces')}/v1/traces"


def _grpc_url(option: str) -> str:
    name = _exporter_variable("ENDPOINT")
    url = option or _value(name) or "http://localhost:4317"
    # As the specification has it, this variable counts only for an endpoint that has no scheme.
    scheme = "http" if _choice(_exporter_variable("INSECURE"), "false", "true") == "true" else "https"
    return _checked_url(name, url if "://" in url else f"{scheme}://{url}")


def _check_the_rest() -> None:
    sampler = _choice("OTEL_TRACES_SAMPLER", *(f"parentbased_{name}" for name in _SAMPLERS), *_SAMPLERS)
    if sampler.endswith("traceidratio"):
        _check_number("OTEL_TRACES_SAMPLER_ARG", float, 0, 1, "a number from 0 to 1")
    _check_number(_exporter_variable("TIMEOUT"), float, 0.001, inf, "a positive number")
    for name in _COUNTS:
        _check_number(name, int, 1, inf, "a positive whole number")
    # The numbers are the SDK's defaults.
    batch, queue = "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "OTEL_BSP_MAX_QUEUE_SIZE"
    if int(_value(batch) or 512) > int(_value(queue) or 2048):
        raise StartupError(f"{batch}, which is 512 by default, must not be more than {queue}")
    for name, pair in (_exporter_variable("HEADERS"), _HEADER), ("OTEL_RESOURCE_ATTRIBUTES", _ATTRIBUTE):
        # The value is not quoted, since headers hold credentials.
        if not all(pair.fullmatch(part) for part in _value(name).split(",") if part.strip()):
            raise StartupError(f"{name} must be KEY=VALUE pairs with commas between them")
    for name in map(_exporter_variable, ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")):
        if (path := _value(name)) and not os.access(path, os.R_OK):
            raise _unsupported(name, "a file that can be read")


def _value(name: str) -> str:
    return os.environ.get(name, "").strip()


def _unsupported(name: str, wanted: str) -> StartupError:
    return StartupError(f"{name}={_value(name)!r} is not supported. It must be {wanted}")


def _choice(name: str, default: str, *others: str) -> str:
    if (value := _value(name).lower() or default) not in (default, *others):
        raise _unsupported(name, " or ".join((default, *others)))
    return value


def _check_number(name: str, kind: type[float], least: float, most: float, wanted: str) -> None:
    try:
        fits = not _value(name) or least <= kind(_value(name)) <= most
    except ValueError:
        fits = False
    if not fits:
        raise _unsupported(name, wanted)


def _checked_url(name: str, url: str) -> str:
    try:
        parts = urlsplit(url)
        fits = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        fits = False
    if not fits:
        # The value is not quoted, since a URL can hold a password.
        raise StartupError(f"{name} must be an http:// or https:// URL")
    return url
