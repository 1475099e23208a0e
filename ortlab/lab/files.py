"""Lazy readers for model and array files: values stay on disk until they are displayed."""

import re
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from ortlab.cli.feeds import NUMPY_LOAD_ERRORS
from ortlab.errors import ModelError, OrtlabError
from ortlab.graph import LoadedModel, read_model, walk_tensors
from ortlab.graph.external_data import ExternalDataLocator, is_external
from ortlab.graph.lazy_loader import load_without_weights
from ortlab.verify.values import Array
from ortlab.widgets.tensor.service import TensorService, as_array

MAX_UNCOMPRESSED_BYTES = 2 << 30  # An .npz file cannot be memory-mapped.


def read_model_file(path: Path, allow_hidden: bool = False) -> LoadedModel:
    source = load_without_weights(path) or read_model(path)
    entries = (entry for tensor in walk_tensors(source.proto) for entry in tensor.external_data)
    for location in {str(entry.value) for entry in entries if entry.key == "location"}:
        if not allow_hidden and re.search(r"(^|/)\.(?!\.?/)", location):
            cause = f"{path.name} has weights in {location!r}"
            raise OrtlabError(f"{cause}, and this server shows no hidden file.")
    return source


def find_external_data_errors(source: LoadedModel) -> list[str]:
    """A message for each external data file from which a weight cannot be read."""
    locator, errors = ExternalDataLocator(source.directory), dict[str, str]()
    for tensor in filter(is_external, walk_tensors(source.proto)):
        try:
            locator.locate_tensor(tensor)
        except ModelError as error:
            location = next((e.value for e in tensor.external_data if e.key == "location"), "")
            errors.setdefault(location, f"External data is missing or invalid. {error}")
    return list(errors.values())


def read_arrays(path: Path) -> TensorService:
    try:
        if path.suffix.lower() == ".npz":
            return _read_archive(path)
        with path.open("rb") as file:
            _reject_object_dtype(file)
        return TensorService({"": np.load(path, mmap_mode="r", allow_pickle=False)})
    except NUMPY_LOAD_ERRORS as error:
        cause = f"it is damaged, or is not a NumPy file ({error})"
        raise OrtlabError(f"Cannot read {path.name!r}: {cause}.") from None
    except OrtlabError as error:
        raise OrtlabError(f"{path.name}: {error}") from None


def _read_archive(path: Path) -> TensorService:
    """Read an .npz file, skipping each unreadable array with a note."""
    arrays: dict[str, Array] = {}
    notes, remaining_bytes = [], MAX_UNCOMPRESSED_BYTES
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            try:
                if member.file_size > remaining_bytes:
                    gigabytes = MAX_UNCOMPRESSED_BYTES >> 30
                    raise OrtlabError(f"Only {gigabytes} GB of an .npz file are read.")
                with archive.open(member) as file:
                    _reject_object_dtype(file)
                    arrays[name] = as_array(np.lib.format.read_array(file, allow_pickle=False))
                remaining_bytes -= member.file_size
            except (OrtlabError, *NUMPY_LOAD_ERRORS) as error:
                notes.append(f"{name} is left out. {error}")
    return TensorService(arrays, note=" ".join(notes[:5]) or None)


def _reject_object_dtype(file: IO[bytes]) -> None:
    """NumPy rejects object arrays too, but its message recommends `allow_pickle`."""
    npy = np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    *_, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise OrtlabError("It holds pickled Python objects, and unpickling can run any code.")
    file.seek(0)
