"""Packages a library as a wheel, which has no dependencies."""

import base64
import hashlib
import keyword
import re
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ortlab.errors import ExportError

DEFAULT_VERSION = "0.1.0"

_MODULE = '''"""Custom ops for ONNX Runtime."""

import os


def get_library_path() -> str:
    """Return the path to pass to `SessionOptions.register_custom_ops_library`."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), {library_name!r})
'''


@dataclass(frozen=True)
class Package:
    name: str  # Of both the distribution and its module.
    version: str

    def write_wheel(self, library: Path, platform_tag: str, directory: Path) -> Path:
        """Write a wheel that contains `library` into `directory`, and return its path."""
        stem = f"{canonicalize_name(self.name).replace('-', '_')}-{self.version}"
        tag, metadata = f"py3-none-{platform_tag}", f"{stem}.dist-info"
        texts = {
            f"{self.name}/__init__.py": _MODULE.format(library_name=library.name),
            f"{metadata}/METADATA": (
                f"Metadata-Version: 2.1\nName: {self.name}\nVersion: {self.version}\n"
                "Summary: Custom ops for ONNX Runtime\n"
            ),
            f"{metadata}/WHEEL": (
                f"Wheel-Version: 1.0\nGenerator: ortlab\nRoot-Is-Purelib: false\nTag: {tag}\n"
            ),
        }
        files = {f"{self.name}/{library.name}": library.read_bytes()}
        files |= {name: text.encode() for name, text in texts.items()}
        records = [
            f"{name},sha256={_hash_content(data)},{len(data)}" for name, data in files.items()
        ]
        files[f"{metadata}/RECORD"] = "\n".join([*records, f"{metadata}/RECORD,,\n"]).encode()
        path = directory / f"{stem}-{tag}.whl"
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                entry = zipfile.ZipInfo(name)  # With a fixed timestamp.
                entry.external_attr = 0o100644 << 16
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
        return path


def _hash_content(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def parse_package(name: str | None, version: str | None) -> Package | None:
    if name is None:
        if version is not None:
            raise ExportError("`version` is the version of a wheel, so it needs `package`.")
        return None
    is_identifier = isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*(?<!_)", name, re.ASCII)
    if not is_identifier or keyword.iskeyword(name):
        raise ExportError(f'`package` must be a module name, such as "acme_ops", not {name!r}.')
    if name in sys.stdlib_module_names:
        raise ExportError(f"`package` cannot be {name!r}, which is in the standard library.")
    if isinstance(version, str | None):
        try:
            return Package(name, str(Version(DEFAULT_VERSION if version is None else version)))
        except InvalidVersion:
            pass
    raise ExportError(f'`version` must be a version string, such as "1.2.0", not {version!r}.')
