"""Tells what went wrong at a model's provider, from the error of its client or of a framework around that.

The libraries are known by their classes' names, so none is imported. A provider's own message can quote the
prompt or the key, so callers get only the sentences that are written here.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

from runcontrol_server.agent.values import AgentError


@dataclass(frozen=True)
class _Kind:
    message: str
    retryable: bool
    statuses: tuple[int, ...]
    # The providers' error codes and the libraries' class names, which say more than a status does.
    signs: str


# The first whose sign is found wins: an empty account and a rate limit share a status, for example.
_KINDS = {
    "BAD_KEY": _Kind(
        "The model's provider has no valid API key from this agent: the key is missing, wrong or expired",
        False,
        (401,),
        "API_KEY_INVALID invalid_api_key UnrecognizedClientException ExpiredTokenException "
        "authentication_error NoCredentialsError ChatClientInvalidAuthException",
    ),
    "NO_QUOTA": _Kind(
        "The account at the model's provider has run out of credit or quota",
        False,
        (402,),
        "insufficient_quota billing_error ModelQuotaExceededError",
    ),
    "NOT_ALLOWED": _Kind(
        "The model's provider does not allow this API key to make the request",
        False,
        (403,),
        "permission_error ModelPermissionDeniedError",
    ),
    "UNKNOWN_MODEL": _Kind(
        "The model's provider does not know the model, or something else that the request names",
        False,
        (404,),
        "model_not_found ModelNotFoundError",
    ),
    "RATE_LIMITED": _Kind(
        "The rate limit of the model's provider was reached",
        True,
        (429,),
        "rate_limit_exceeded rate_limit_error throttlingException ModelRateLimitError",
    ),
    "TOO_LARGE": _Kind(
        "The request is too large for the model",
        False,
        (413,),
        "context_length_exceeded ContextOverflowError ContextWindowExceededError "
        "ModelContextWindowExceededError",
    ),
    "TIMED_OUT": _Kind(
        "The model's provider did not answer in time",
        True,
        (408, 504),
        "APITimeoutError ModelTimeoutError ModelRequestTimeout TimeoutException ReadTimeoutError "
        "TimeoutError",
    ),
    "NO_CONNECTION": _Kind(
        "The model's provider could not be reached, or the connection broke",
        True,
        (),
        "APIConnectionError ModelConnectionError IncompleteStreamError TransportError ConnectionError "
        "HTTPClientError ClientConnectionError ClientPayloadError",
    ),
    "REQUEST_REFUSED": _Kind(
        "The model's provider refused the request",
        False,
        (),
        "invalid_prompt invalid_image invalid_image_format image_parse_error unsupported_image_media_type "
        "ChatClientContentFilterException ChatClientInvalidRequestException ModelRefusalError "
        "ModelInvalidRequestError",
    ),
    "PROVIDER_FAILED": _Kind("The model's provider failed or is overloaded", True, (409, 424), ""),
}

_CLIENTS = ("openai", "anthropic", "google.genai", "litellm", "groq")
# The base class of a library's errors from a provider, by the library's top package.
_BASES = {
    *((client.partition(".")[0], "APIError") for client in _CLIENTS),
    ("pydantic_ai", "ModelAPIError"),
    ("langchain_core", "ModelError"),
    ("agents", "ModelTimeoutError"),
    ("agent_framework", "ChatClientInvalidAuthException"),
    ("agent_framework", "ChatClientInvalidRequestException"),
    ("agent_framework", "ChatClientContentFilterException"),
}
_TRANSPORTS = {"httpx", "httpx2", "aiohttp"}
_BEDROCK = re.compile(r"(Converse|InvokeModel)\w*")
_NO_KEY = re.compile(r"api[ _]key|authentication method", re.IGNORECASE)


class ProviderError(AgentError):
    """Fails the run as PROVIDER_ERROR. Raise it for a failure that the provider's client only reports.

    `code` is the provider's own, such as "rate_limit_exceeded", or a `Failure.reason`. It is never shown.
    """

    def __init__(self, http_status: int = 0, code: str = "") -> None:
        super().__init__(http_status, code)
        # An error inside a stream comes with the stream's own status, 200.
        self.http_status = http_status if 400 <= http_status < 600 else 0
        self.reason = _reason(self.http_status, set(re.findall(r"\w+", code)))
        self.retryable = _KINDS[self.reason].retryable

    def __str__(self) -> str:
        return _KINDS[self.reason].message + (f" (HTTP {self.http_status})" if self.http_status else "")


def _reason(status: int, signs: set[str]) -> str:
    by_sign = (name for name, kind in _KINDS.items() if signs & {name, *kind.signs.split()})
    by_status = (name for name, kind in _KINDS.items() if status in kind.statuses)
    refused = 400 <= status < 500 or (not status and "invalid_request_error" in signs)
    return next(by_sign, "") or next(by_status, "REQUEST_REFUSED" if refused else "PROVIDER_FAILED")


def recognise(error: BaseException) -> ProviderError | None:
    """None unless a provider's error is among the causes."""
    found = []
    for cause in _causes(error, set()):
        if isinstance(cause, ProviderError):
            return cause
        if _is_providers(cause):
            found.append(cause)
        elif not found and _lacks_key(cause):
            return ProviderError(code="BAD_KEY")
    if not found:
        return None
    return ProviderError(next(filter(None, map(_status, found)), 0), " ".join(map(_signs, found)))


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """An error's context is no cause: the handler of a provider's error may have a fault of its own."""
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _causes(member, seen)
        error = error.__cause__


def _classes(error: BaseException) -> set[tuple[str, str]]:
    return {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}


def _frames_in(error: BaseException, packages: tuple[str, ...]) -> list[bool]:
    """For each frame that the error passed through, whether it belongs to one of the packages."""
    prefixes = tuple(f"{package}." for package in packages)
    return [
        str(frame.f_globals.get("__name__")).startswith(prefixes) for frame, _ in walk_tb(error.__traceback__)
    ]


def _is_providers(error: BaseException) -> bool:
    classes = _classes(error)
    packages = {package for package, _ in classes}
    if "botocore" in packages:
        # Tools use the same client for the rest of AWS.
        operations = (frame.f_locals.get("operation_name") for frame, _ in walk_tb(error.__traceback__))
        return any(
            isinstance(name, str) and _BEDROCK.fullmatch(name)
            for name in (getattr(error, "operation_name", None), *operations)
        )
    # Some clients let the errors of their HTTP library through, as all do in the middle of a stream.
    return bool(classes & _BASES) or bool(packages & _TRANSPORTS and any(_frames_in(error, _CLIENTS)))


def _lacks_key(error: BaseException) -> bool:
    """Without a key, a client raises an ordinary error before it sends anything."""
    return any(_frames_in(error, _CLIENTS)[-1:]) and bool(_NO_KEY.search(str(error)))


def _status(error: BaseException) -> int:
    response: Any = getattr(error, "response", None)
    aws = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    statuses = getattr(error, "status_code", None), getattr(error, "code", None), aws
    return next((status for status in statuses if isinstance(status, int)), 0)


def _signs(error: BaseException) -> str:
    names = [name for _, name in _classes(error)]
    for attribute in "body", "details", "response":
        names += _codes(getattr(error, attribute, None))
    return " ".join(names)


def _codes(body: Any) -> Iterator[str]:
    if isinstance(body, list):
        for item in body:
            yield from _codes(item)
    elif isinstance(body, dict):
        for key, value in body.items():
            if isinstance(value, str) and key.lower() in ("code", "type", "reason"):
                yield value
            else:
                yield from _codes(value)
