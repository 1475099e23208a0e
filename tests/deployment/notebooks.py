"""Writes and executes small notebooks."""

import json
import subprocess
import sys


def write_notebook(path, *cells, tags=None):
    """`tags` maps a cell index to that cell's tags."""
    code_cells = [
        {
            "cell_type": "code",
            "id": f"cell{index}",
            "metadata": {"tags": (tags or {}).get(index, [])},
            "source": source.strip(),
            "outputs": [],
            "execution_count": None,
        }
        for index, source in enumerate(cells)
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}}
    path.write_text(json.dumps(notebook | {"cells": code_cells}))
    return path


def execute_notebook(path, **options):
    command = [sys.executable, "-c", "from nbclient.cli import main; main()", "--inplace", path]
    subprocess.run(command, check=True, **options)
