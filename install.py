"""Installs this checkout, editable, with the extras given as "a,b". `make` runs this file.

Every build of ONNX Runtime writes the same files, and pip would satisfy ortlab's dependency by
installing the CPU build over another one.
"""

import importlib.metadata
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def expand_extras(extras: str) -> Iterator[str]:
    for extra in extras.split(","):
        for requirement in PROJECT["optional-dependencies"][extra]:
            nested = re.fullmatch(r"ortlab\[(.*)\]", requirement)
            yield from expand_extras(nested[1]) if nested else [requirement]


def get_pip_arguments(extras: str) -> list[list[str]]:
    """Return the arguments of each `pip install` command."""
    builds = set(importlib.metadata.packages_distributions().get("onnxruntime", ()))
    if builds <= {"onnxruntime"}:
        return [["--editable", f"{ROOT}[{extras}]"]]
    dependencies = [item for item in PROJECT["dependencies"] if not item.startswith("onnxruntime>")]
    return [[*dependencies, *expand_extras(extras)], ["--no-deps", "--editable", str(ROOT)]]


if __name__ == "__main__":
    for arguments in get_pip_arguments(sys.argv[1]):
        if code := subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *arguments]):
            sys.exit(code)
