"""What a request's `forwardedProps` ask of its runs: settings for the agent, and options for RunControl."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Final, TypeVar

from ag_ui import core as ag

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import jsontext
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.control.caller import Caller
from runcontrol_server.rules import fields

# CopilotKit and AG-UI's LangGraph client add these by themselves, and others that start with "__".
_OF_LIBRARIES: Final = frozenset({
    "a2uiCatalogAvailable", "cloud", "copilotCloudPublicApiKey", "copilotkit", "injectA2UITool",
    "nodeName", "streamMode", "streamSubgraphs", "threadMetadata",
})  # fmt: skip
# Front ends for LangGraph put their settings in these objects, alone or as `config.configurable`.
_WRAPPERS: Final = ("config", "configurable", "context")
# These would steer LangGraph's own server. As settings they would be accepted and do nothing.
_UNSUPPORTED: Final = {
    "command": "Answer interrupts with `resume`",
    "recursion_limit": "The agent sets its own",
}
# CopilotKit's guides pass a user's token this way, and settings are stored where other callers can read them.
_CREDENTIAL: Final = re.compile(r"(authorization|token|api[-_]?key|secret|password)$", re.IGNORECASE)
_STREAMING: Final = {"tokens": api.STREAMING_TOKENS, "messages": api.STREAMING_MESSAGES}
_ON_CRASH: Final = {"continue": api.ON_CRASH_CONTINUE, "fail": api.ON_CRASH_FAIL}
_STEERS: Final = {"reject": False, "steer": True}
_MOST_KEYS: Final = 1000

T = TypeVar("T")


@dataclass(frozen=True)
class Forwarded:
    streaming: "api.Streaming.ValueType"
    on_crash: "api.OnCrash.ValueType"
    steers: bool
    keep_effects: bool
    settings_json: str
    # One for each key that is not in the settings as it was given.
    warnings: list[str]


def _option(input: ag.RunAgentInput, name: str) -> Any:
    ours = input.forwarded_props.get("runcontrol") if isinstance(input.forwarded_props, dict) else None
    return ours.get(name) if isinstance(ours, dict) else None


def wants_regeneration(input: ag.RunAgentInput) -> bool:
    return _option(input, "regenerate") is True


def wants_to_proceed(input: ag.RunAgentInput) -> bool:
    return _flag(input, "proceed")


def _flag(input: ag.RunAgentInput, name: str) -> bool:
    if not isinstance(given := _option(input, name), bool | None):
        raise invalid(f"forwardedProps.runcontrol.{name}", "must be true or false")
    return bool(given)


def _choice(input: ag.RunAgentInput, name: str, choices: Mapping[str, T], default: T) -> T:
    if (choice := _option(input, name)) is None:
        return default
    if not isinstance(choice, str) or choice not in choices:
        words = " or ".join(f'"{word}"' for word in choices)
        raise invalid(f"forwardedProps.runcontrol.{name}", f"must be {words}")
    return choices[choice]


def _unwrapped(props: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each key and its value. Those inside a wrapper come after those beside it."""
    wrappers = [name for name in _WRAPPERS if isinstance(props.get(name), dict)]
    yield from ((key, value) for key, value in props.items() if key not in wrappers)
    for name in wrappers:
        yield from _unwrapped(props[name])


def _why_left_out(key: str, caller: Caller, user_settings: Container[str]) -> str:
    """Empty for a key that can be a setting."""
    if _CREDENTIAL.search(key):
        return "It looks like a credential, and settings are stored"
    alone = jsontext.dumps({key: None})
    try:
        fields.settings("forwardedProps", alone)
        caller.must_keep_to(user_settings, alone)
    except Refused as error:
        return error.message
    return _UNSUPPORTED.get(key, "")


def read(input: ag.RunAgentInput, caller: Caller, user_settings: Container[str]) -> Forwarded:
    """A key that StartRun would refuse is left out with a warning, and does not fail the request.

    A page sends the same properties with every request, and may mean some for its own back end.
    """
    return Forwarded(
        _choice(input, "streaming", _STREAMING, api.STREAMING_UNSPECIFIED),
        _choice(input, "onCrash", _ON_CRASH, api.ON_CRASH_UNSPECIFIED),
        _choice(input, "onBusy", _STEERS, False),
        _flag(input, "keepEffects"),
        *_settings(input.forwarded_props, caller, user_settings),
    )


def _settings(props: Any, caller: Caller, user_settings: Container[str]) -> tuple[str, list[str]]:
    if not isinstance(props, dict):
        return "", [] if props is None else ["forwardedProps must be a JSON object"]
    given = list(islice(_unwrapped(props), _MOST_KEYS + 1))
    if len(given) > _MOST_KEYS:
        raise invalid("forwardedProps", f"has over {_MOST_KEYS} keys")
    values: dict[str, Any] = {}
    warnings = []
    for key, value in given:
        if key in _OF_LIBRARIES or key.startswith("__") or key == "runcontrol":
            continue
        if why := _why_left_out(key, caller, user_settings):
            warnings.append(f"{key!r} is left out. {why}")
        else:
            if values.get(key, value) != value:
                warnings.append(f"{key!r} has two values, and only the inner one is used")
            values[key] = value
    settings_json = jsontext.dumps(values) if values else ""
    fields.settings("forwardedProps", settings_json)
    return settings_json, warnings
