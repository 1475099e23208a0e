"""Keeping a tensor view consistent while the caller modifies its arrays."""

import zlib
from collections.abc import Iterable

import numpy as np

from ortlab.verify.values import Array, iterate_chunks
from ortlab.widgets.tensor.service import Tensor

MAX_COPIED_BYTES = 256 << 20
_SAMPLE_STRIDE = 1021  # Prime, so that it rarely aliases with an axis.


class ArraySnapshot:
    """Copies `tensors` up to `MAX_COPIED_BYTES` in total, and takes a checksum of the others."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._checksums: list[tuple[Array, int]] = []
        remaining_bytes = MAX_COPIED_BYTES
        for tensor in sorted(tensors, key=lambda tensor: tensor.array.nbytes):
            array = tensor.array
            remaining_bytes -= array.nbytes
            if remaining_bytes >= 0 or array.dtype.hasobject:
                tensor.array = array.copy(order="K")
            elif not _is_read_only_file(array):
                self._checksums.append((array, _compute_checksum(array)))

    def has_changed(self) -> bool:
        return any(_compute_checksum(array) != checksum for array, checksum in self._checksums)


def _is_read_only_file(array: Array) -> bool:
    return isinstance(array.base, np.memmap) and array.base.mode == "r"


def _compute_checksum(array: Array) -> int:
    """A sum detects a changed element at memory speed, and a sample detects reordering."""
    checksum = 0
    for _, chunk in iterate_chunks(array):
        data = np.ascontiguousarray(chunk).view(np.uint8)
        aligned_size = data.size // 8 * 8
        total = data[:aligned_size].view(np.uint64).sum()
        for part in (total, data[aligned_size:], chunk[::_SAMPLE_STRIDE]):
            checksum = zlib.crc32(part.tobytes(), checksum)
    return checksum
