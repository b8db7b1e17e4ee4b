"""The operator's address, and one attempt to deliver to it."""

import os
import urllib.request
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

import aiohttp

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.settings import Listen, Settings
from runcontrol_server.edges.webhook.signing import Signer

_TIMEOUT_SECONDS = 15
_OVERLOADED = 429, 502, 503, 504


class Refusal(NamedTuple):
    # For the log. It has neither the address, which may hold a token, nor anything that the receiver wrote.
    why: str
    overloaded: bool = False
    retry_after: float = 0


def _seconds(retry_after: str) -> float:
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time()
    return 0


def _proxy_for(url: SplitResult) -> str | None:
    """aiohttp's own way of finding it takes a thread for each request."""
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    # As for curl, the scheme may be left out.
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise StartupError(f"--webhook needs an http:// or https:// proxy in {url.scheme.upper()}_PROXY")
    return proxy


class Receiver:
    def __init__(self, settings: Settings) -> None:
        os.environ.pop("RUNCONTROL_WEBHOOK", None)
        try:
            url = urlsplit(settings.webhook)
            if not url.hostname or url.port == 0:
                raise ValueError
        except ValueError:
            raise StartupError("--webhook has no valid host and port") from None
        is_local = Listen(url.hostname, 0).is_loopback
        if url.scheme == "http" and not (is_local or settings.trust_network):
            raise StartupError("--webhook needs https:// for another machine, or else --trust-network")
        self.host = url.hostname
        self._url = settings.webhook
        self._signer = Signer(settings.webhook_secret_file)
        self._proxy = None if is_local else _proxy_for(url)
        self._http = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"content-type": "application/json", "user-agent": "RunControl"},
            auto_decompress=False,
        )

    async def post(self, message_id: str, body: bytes) -> Refusal | None:
        """Only the answer's status and headers are read."""
        headers = self._signer.headers(message_id, body)
        try:
            async with self._http.post(
                self._url, data=body, headers=headers, allow_redirects=False, proxy=self._proxy
            ) as answer:
                status, retry_after = answer.status, answer.headers.get("retry-after", "")
        except TimeoutError:
            return Refusal(f"no answer in {_TIMEOUT_SECONDS} s")
        except aiohttp.ClientConnectorCertificateError as error:
            return Refusal(str(error.certificate_error))
        except aiohttp.ClientHttpProxyError as error:
            return Refusal(f"status {error.status} from the proxy")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return Refusal(type(error).__name__)
        if 200 <= status < 300:
            return None
        why = f"status {status}" + (", and redirects are not followed" if 300 <= status < 400 else "")
        return Refusal(why, status in _OVERLOADED, _seconds(retry_after))

    async def close(self) -> None:
        await self._http.close()
