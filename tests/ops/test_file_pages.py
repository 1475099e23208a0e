"""Releasing the pages of a weight must never change its contents."""

import mmap

import numpy as np
import pytest

from ortlab.binding.file_pages import release_file_pages


@pytest.mark.parametrize("kind", ["file", "modified file", "anonymous"])
def test_contents_survive(kind, tmp_path):
    expected = np.random.default_rng(0).integers(1, 255, 1 << 20, np.uint8)
    expected.tofile(path := tmp_path / "weights")
    with path.open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    array = mapped.copy() if kind == "anonymous" else mapped
    if kind == "modified file":
        array[300_000] = expected[300_000] = 0
    np.testing.assert_array_equal(array, expected)
    release_file_pages(array.ctypes.data, array.nbytes)
    np.testing.assert_array_equal(array, expected)
