"""Limits the rate of failed sign-ins from each address.

Many callers can share an address, behind a proxy or a sidecar. So every credential is checked, and a good one
is let in at once whatever its neighbours do. Only the failures are held back.
"""

import asyncio
import ipaddress
import logging
import time
from collections import OrderedDict
from urllib.parse import unquote

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused

log = logging.getLogger("runcontrol.auth")

_ADDRESSES = 10_000
_DELAY_SECONDS = 1
_MOST_DELAYED = 500
_LOG_SECONDS = 60


def _source(peer: str) -> str:
    """From HOST:PORT, or gRPC's ipv4:HOST:PORT. One IPv6 machine commonly has a whole /64 to choose from."""
    host = unquote(peer).removeprefix("ipv4:").removeprefix("ipv6:").rpartition(":")[0].strip("[]")
    if ":" not in host:
        return host
    address = ipaddress.IPv6Address(host)
    return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))


class FailedSignIns:
    def __init__(self) -> None:
        # When each address will have its whole allowance again. The one that failed longest ago is first.
        self._clear_at: OrderedDict[str, float] = OrderedDict()
        self._delayed = 0
        self._next_log = 0.0

    async def count(self, peer: str) -> None:
        """Past the limit it raises `Refused`, and takes its time."""
        source, now = _source(peer), time.monotonic()
        owed = max(self._clear_at.pop(source, now) - now, 0)
        allowed = owed * limits.FAILED_SIGN_INS_A_SECOND <= limits.FAILED_SIGN_INS - 1
        self._clear_at[source] = now + owed + allowed / limits.FAILED_SIGN_INS_A_SECOND
        if len(self._clear_at) > _ADDRESSES:
            self._clear_at.popitem(last=False)
        if allowed:
            return
        if now > self._next_log:
            self._next_log = now + _LOG_SECONDS
            log.warning("Too many sign-ins from %s have failed", source)
        if self._delayed < _MOST_DELAYED:
            self._delayed += 1
            try:
                await asyncio.sleep(_DELAY_SECONDS)
            finally:
                self._delayed -= 1
        raise Refused("SIGN_INS_LIMITED", "The token is not valid, and too many from this address were not")
