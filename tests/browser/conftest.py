import pytest

from tests.browser import lab as jupyterlab
from tests.browser.extension import serve_installed
from tests.support import require_dependency, require_module


@pytest.fixture(scope="session")
def browser():
    require_module("playwright")
    require_dependency(jupyterlab.find_chromium(), "Chromium is not on the PATH")
    with jupyterlab.launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def lab(browser, tmp_path_factory):
    """JupyterLab: `with lab.open_notebook() as notebook: notebook.show_view("...")`."""
    require_module("jupyterlab")
    with jupyterlab.serve_lab(tmp_path_factory.mktemp("lab"), browser) as lab:
        yield lab


@pytest.fixture(scope="session")
def shared_notebook(lab):
    """One notebook for all the tests that can share it, since a page and a kernel start slowly."""
    with lab.open_notebook() as notebook:
        yield notebook


@pytest.fixture
def notebook(shared_notebook):
    """The shared notebook, without the cells of earlier tests. Their variables are still there."""
    shared_notebook.clear_cells()
    yield shared_notebook
    shared_notebook.check_console()


@pytest.fixture(scope="session")
def installed_lab(browser, installed, tmp_path_factory):
    """JupyterLab in an environment that has ortlab, and so its extension, from the wheel."""
    require_module("jupyterlab")
    with serve_installed(tmp_path_factory.mktemp("installed-lab"), browser, installed) as lab:
        yield lab
