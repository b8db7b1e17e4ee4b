"""ADK's ways to fail, as errors that tell a caller the cause."""

import logging
from traceback import walk_tb

from google.adk.events import Event

from runcontrol_server.adapters.adk.credentials import Vault
from runcontrol_server.adapters.adk.history import ABORTED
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


def check_ending(last: Event, vault: Vault) -> None:
    """Raises if the run's last event reports a failure. A reply that was only cut short stands."""
    error = last.error_code or (last.finish_reason if last.finish_reason == "MAX_TOKENS" else None)
    if error in _NO_FAILURES:
        return
    code, message = str(getattr(error, "value", error)), last.error_message or ""
    # ADK passes on an error event of the Responses API as JSON, and one of the Interactions API by its code.
    of_provider = (code == "OTHER" and message.startswith("{")) or (
        last.interaction_id and not last.finish_reason
    )
    parts = (last.content and last.content.parts) or ()
    if of_provider or all(part.thought or part.text == "" for part in parts):
        log.error("%s: %s", code, vault.redact(message))
        if of_provider:
            raise ProviderError(int(code) if code.isdecimal() else 0, f"{code} {message}")
        raise AgentError(f"The agent ended with the error {code}")
