"""External data that the caller's `SessionOptions` locate or provide."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from onnxruntime import SessionOptions

from ortlab.engine.option_overrides import get_config_entry
from ortlab.graph import LoadedModel, external_data, walk_tensors
from ortlab.graph.session_serialization import DATA_DIRECTORY_OPTION


def apply_data_directory(source: LoadedModel, options: SessionOptions | None) -> LoadedModel:
    """Return `source` with the external data directory of `options`, if it has none."""
    directory = options and get_config_entry(options, DATA_DIRECTORY_OPTION)
    if not directory or source.directory:
        return source
    return replace(source, directory=Path(directory).resolve())


def has_external_data(source: LoadedModel) -> bool:
    return any(map(external_data.is_external, walk_tensors(source.proto)))


def is_external_data_error(source: LoadedModel, error: Exception) -> bool:
    entries = (entry for tensor in walk_tensors(source.proto) for entry in tensor.external_data)
    locations = {str(entry.value) for entry in entries if entry.key == "location"}
    return any(text in str(error) for text in ("external", "External", *locations))


@contextmanager
def serialize_with_original_locations(source: LoadedModel) -> Iterator[tuple[bytes, Path]]:
    """Like `serialize_for_session`, for options that may provide some external tensors.

    Python cannot list those tensors, so every location is preserved and a file may be absent.
    A file that exists is still validated.
    """
    with tempfile.TemporaryDirectory(prefix="ortlab-") as empty_directory:
        directory = source.directory or Path(empty_directory)
        locator = external_data.ExternalDataLocator(source.directory)
        for tensor in filter(external_data.is_external, walk_tensors(source.proto)):
            locations = [entry.value for entry in tensor.external_data if entry.key == "location"]
            if not all(map(_is_plain_text, locations)) or any(
                os.path.lexists(directory / location) for location in locations
            ):
                locator.locate_tensor(tensor)
        yield source.proto.SerializeToString(), directory


def _is_plain_text(location: str | bytes) -> bool:
    return isinstance(location, str) and "\0" not in location
