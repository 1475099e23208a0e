"""The manual's examples run, its links resolve, and what is public has a docstring."""

import contextlib
import inspect
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import ortlab
from docs import generate_api
from ortlab import cli, magics
from ortlab.binding.ffi import ffi
from ortlab.registry import change_events, index
from tests.docs_fixtures import create_namespace
from tests.support import require_dependency, require_module, require_nvcc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(
    path
    for path in (ROOT / "notebooks").rglob("*")
    if path.suffix in (".ipynb", ".md")
    if ".ipynb_checkpoints" not in path.parts
)
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The examples of these pages need nothing that the page does not show.
SELF_CONTAINED_PAGES = {
    "README",
    "signatures",
    "kernels",
    "blocks",
    "sessions",
    "migrating",
    "cuda",
}
_retained_definitions = []  # ONNX Runtime references ops by address until the process exits.


def extract_cells(page):
    """Yields the Python blocks, `%%kernel` cells and `ortlab` commands as notebook cells."""
    for language, source in BLOCK.findall(page.read_text()):
        if language == "python" or source.startswith("%%kernel"):
            yield re.sub(r"(?m)^pandas\..*", "", source)  # It is in no extra.
        elif language == "sh":
            for line in re.findall(r"(?m)^ortlab (.*)", source):
                yield f"assert _command({shlex.split(line, comments=True)}) == 0"


@pytest.fixture
def empty_registry():
    """A page sees no op of another page or test, and leaves none."""
    previous = dict(index._definitions)
    index._definitions.clear()
    change_events.notify_listeners()
    yield
    _retained_definitions.extend(index._definitions.values())
    index._definitions.clear()
    index._definitions.update(previous)
    change_events.notify_listeners()


@pytest.fixture
def shell(empty_registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shell = InteractiveShell.instance(
        config=Config(HistoryManager={"enabled": False}),
        ipython_dir=str(tmp_path),
        user_ns={"_command": cli.main},
    )
    magics.install_magics(shell)
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(extract_cells(page))],
    ids=lambda page: page.stem,
)
@pytest.mark.filterwarnings("ignore:Going on without CUDAExecutionProvider")
def test_the_examples_run(page, shell, capsys):
    if page.stem == "cuda":
        require_nvcc()
    if page.stem == "api":
        require_module("torch")
    if page.stem == "migrating":
        require_module("onnxruntime_extensions")
    with (
        contextlib.nullcontext({})
        if page.stem in SELF_CONTAINED_PAGES
        else create_namespace(page.stem) as names
    ):
        shell.push(names)
        for cell in extract_cells(page):
            shell.run_cell(cell, store_history=True).raise_error()
            printed = capsys.readouterr().out
            for expected_line in re.findall(r"(?m)^# (Replaced .*)", cell):
                assert expected_line in printed


def test_the_op_to_migrate_from_is_valid_cpp():
    header = Path(os.environ.get("ORT_HEADER", ""))
    require_dependency(header.is_file(), "ORT_HEADER does not name onnxruntime_c_api.h")
    blocks = BLOCK.findall((ROOT / "docs/migrating.md").read_text())
    (source,) = [source for _, source in blocks if source.startswith("#include")]
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{header.parent}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_each_field_has_a_row_and_each_row_a_test():
    table = (ROOT / "docs/interface.md").read_text()
    tests = "".join(path.read_text() for path in (ROOT / "tests/ops").glob("*.py"))
    assert [name for name, _ in ffi.typeof("OrtCustomOp").fields if f"`{name}`" not in table] == []
    for row in re.findall(r"^\| `.*", table, re.MULTILINE):
        names = re.findall(r"`(test_\w+)`", row)
        assert names and all(f"def {name}(" in tests for name in names), row


def read_prose(path):
    if path.suffix == ".md":
        return BLOCK.sub("", path.read_text())
    notebook_cells = json.loads(path.read_bytes())["cells"]
    return "\n".join(
        "".join(cell["source"]) for cell in notebook_cells if cell["cell_type"] == "markdown"
    )


def get_anchors(path):
    """Returns the heading anchors that GitHub generates."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(path):
    text = read_prose(path)
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", re.sub(r"`[^`]*`", "", text)):
        name, _, anchor = unquote(link).partition("#")
        target = (path.parent / name).resolve() if name else path
        # `ortlab lab` copies the notebooks alone.
        is_not_copied = path.suffix == ".ipynb" and target.suffix != ".ipynb"
        if not target.exists() or is_not_copied or (anchor and anchor not in get_anchors(target)):
            yield link
    for name in re.findall(r"`((?:docs|notebooks|tests|benchmarks)/[\w./]+)`", text):
        if not (ROOT / name).exists():
            yield name


def test_every_link_resolves():
    broken = [(path.name, link) for path in PAGES + NOTEBOOKS for link in find_broken_links(path)]
    assert broken == []


def test_the_tutorial_leads_from_each_notebook_to_the_next():
    tutorial = sorted(ROOT.glob("notebooks/[0-9][0-9]_*.ipynb"))
    for notebook, following in itertools.pairwise(tutorial):
        assert f"]({following.name})" in read_prose(notebook)


def test_the_api_reference_is_up_to_date():
    require_module("torch")
    expected = generate_api.generate_reference()
    assert generate_api.OUTPUT_PATH.read_text(encoding="utf-8") == expected, "run `make docs`"


def test_public_names_and_methods_have_docstrings():
    require_module("torch")
    public = dict(generate_api.get_public_objects())
    public |= {name: getattr(ortlab, name) for name in ortlab.__all__}
    assert [name for item in public.items() for name in find_undocumented(*item)] == []


def test_public_functions_document_their_arguments_and_have_an_example():
    require_module("torch")
    incomplete = []
    for name, function in generate_api.get_public_objects():
        if name.startswith(("ortlab.", "Op.")) and inspect.isfunction(function):
            sections = generate_api.parse_docstring(function)
            parameters = inspect.signature(function).parameters.keys() - {"self"}
            documented = set(re.findall(r"(?m)^\**(\w+):", sections.get("Args", "")))
            if documented != parameters or "Example" not in sections:
                incomplete.append(name)
    assert incomplete == []


def find_undocumented(name, value):
    # A dataclass without a docstring is given its signature as one.
    docstring = value.__doc__
    if not docstring or (inspect.isclass(value) and docstring.startswith(f"{value.__name__}(")):
        yield name
    bases = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("ortlab")]
    for key, member in (item for base in bases for item in vars(base).items()):
        is_code = inspect.isroutine(member) or isinstance(member, property)
        if is_code and not key.startswith("_") and not inspect.getdoc(getattr(value, key)):
            yield f"{name}.{key}"
