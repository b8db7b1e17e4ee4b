"""ADK's ways to fail, as errors that tell a caller the cause."""

import logging
from traceback import walk_tb

from google.adk.events import Event

from runcontrol_server.adapters.adk.credentials import Vault
from runcontrol_server.adapters.adk.open_calls import ABORTED
from runcontrol_server.agent import AgentError, ProviderError

log = logging.getLogger("runcontrol.agent")

# ADK gives the last of these to a reply that ended normally with nothing to say, as one may after a tool.
_NO_FAILURES = (None, ABORTED, "MODEL_RETURNED_NO_CONTENT")
# The functions in which ADK's Anthropic and LiteLLM models refuse a file, without asking the provider.
_FILE_CHECKS = {"_part_to_message_block", "_normalize_image_media_type", "_get_content"}


def explained(error: BaseException) -> AgentError | None:
    """The error to raise in the place of this one, if there is a better one."""
    # ADK wraps what a plugin raises.
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, AgentError):
        return error.__cause__
    if isinstance(error, ValueError | NotImplementedError):
        *_, (frame, _) = walk_tb(error.__traceback__)
        if frame.f_code.co_name in _FILE_CHECKS and frame.f_globals["__name__"].startswith("google.adk."):
            return ProviderError(code="REQUEST_REFUSED")
    return None


def failure_in(event: Event) -> AgentError | None:
    """What the run fails with if this is its last event. A reply that was only cut short stands."""
    error = event.error_code or (event.finish_reason if event.finish_reason == "MAX_TOKENS" else None)
    if error in _NO_FAILURES:
        return None
    code, message = str(getattr(error, "value", error)), event.error_message or ""
    # ADK passes on an error event of the Responses API as JSON, and one of the Interactions API by its code.
    if (code == "OTHER" and message.startswith("{")) or (event.interaction_id and not event.finish_reason):
        return ProviderError(int(code) if code.isdecimal() else 0, f"{code} {message}")
    parts = (event.content and event.content.parts) or ()
    if all(part.thought or part.text == "" for part in parts):
        return AgentError(f"The agent ended with the error {code}")
    return None


def check_ending(last: Event, vault: Vault) -> None:
    if failure := failure_in(last):
        log.error("%s: %s", last.error_code or last.finish_reason, vault.redact(last.error_message or ""))
        raise failure
