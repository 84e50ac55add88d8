"""Makes glibc give freed memory back to the system.

It has a heap for each thread. Left alone, every worker thread that has ever tokenized a 200K-token
prompt keeps about 80 MiB, and a large host has 32 of them.
"""

import ctypes
import platform

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 288 * 2**10  # Above the 256 KiB that asyncio allocates for every read of a socket.


def limit_kept_memory() -> None:
    """Fix glibc's thresholds, which otherwise rise to the largest block that was ever freed."""
    if _HAS_GLIBC:
        for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, _KEPT_BYTES)


def release_free_memory() -> None:
    """Give back every free page, even below a block in use. It takes a millisecond or more."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
