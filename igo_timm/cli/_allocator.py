"""Keeps freed memory in the process, which spares a CPU run its page faults."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory in this process. With another C library, do nothing.

    By default it hands each large activation back to the system, which zeroes it for the next pass. The
    setting lasts as long as the process, so our commands make it and `train` does not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
