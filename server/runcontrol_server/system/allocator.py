"""The settings of the C library's allocator, for the server."""

import ctypes

from runcontrol_server.contract import limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)


def give_back_large_blocks() -> None:
    """Once it has freed a large block, glibc keeps all later ones of up to 32 MiB for itself.

    A burst of uploads would then leave the server large for good. Other C libraries do not do this.
    """
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 * limits.MIB)
        mallopt(_M_TRIM_THRESHOLD, 8 * limits.MIB)


def give_back_free_memory() -> None:
    """Small blocks too, such as those in which gRPC receives a large message. It takes milliseconds."""
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)
