"""Unmaps the pages of a memory-mapped weight, once `setup` has made its own copy."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np

_MIN_BYTE_COUNT = 1 << 18
_FILE_PAGE_BIT = 1 << 61  # In /proc/self/pagemap. A private page loses it when it is written.


def release_file_pages(address: int, byte_count: int) -> None:
    """Do nothing unless all the range's whole pages are a file's. A read maps them again."""
    first, stop = -(-address // mmap.PAGESIZE), (address + byte_count) // mmap.PAGESIZE
    if byte_count < _MIN_BYTE_COUNT:
        return
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
        file.seek(8 * first)
        entries = np.frombuffer(file.read(8 * (stop - first)), np.uint64)
        if len(entries) == stop - first and (entries & _FILE_PAGE_BIT).all():
            start, length = first * mmap.PAGESIZE, (stop - first) * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
            )
