"""The kernel's side of the Ops panel, in a real shell."""

import itertools
import json

import pytest
from IPython.core.interactiveshell import InteractiveShell

from ortlab import magics
from ortlab.lab.jupyter_comm import PanelService

_domain_ids = itertools.count()


class Notebook:
    """Each instance has its own op domain, because the registry is global to the process."""

    def __init__(self, shell):
        self.shell, self.panel, self.domain = (
            shell,
            PanelService(shell),
            f"panel{next(_domain_ids)}",
        )

    def run_cell(self, source, cell="some"):
        self.result = self.shell.run_cell(source, store_history=True, cell_id=cell)
        return self._read_report()

    def define_op(self, signature, body="...", cell="op"):
        header = "import numpy as np, ortlab\nfrom ortlab import *"
        self.run_cell(
            f"{header}\n@op(domain={self.domain!r})\ndef Mine{signature}:\n    {body}", cell
        )
        self.result.raise_error()

    def send_request(self, method, **parameters):
        self.panel.handle_request(method, {"op": self.op["key"], **parameters})
        return self._read_report()

    def _read_report(self):
        report = json.loads(json.dumps(self.shell.payload_manager.read_payload()[-1]))
        self.op = next(op for op in report["ops"] if op["domain"] == self.domain)
        self.kernels = {kernel["name"]: kernel for kernel in self.op["kernels"]}
        return report


@pytest.fixture
def notebook(tmp_path):
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path))
    magics.install_magics(shell)
    notebook = Notebook(shell)
    notebook.panel.register_hooks()
    yield notebook
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


@pytest.mark.parametrize("language", ["python", "c"])
@pytest.mark.parametrize(
    "signature",
    [
        "(x: Float[...], *, alpha: float = 1.0) -> Float[...]",
        '(x: Float[..., "i"], b: Float["i"] | None, *, s: int = 2) -> Float[..., "i * s", 3]',
        '(x: Float32[..., "n"], *, mode: str = "a") -> tuple[Float32[...], Int64[..., "n // 2"]]',
        '(x: Float["n", 4]) -> tuple[Int64["?k"], Float["?k", 4]]',
        '(*xs: Float["n"]) -> Float["n"]',
        '(x: Float["n"]) -> tuple[Float["n"], Float["n"] | None]',
        "(x: Float) -> Float",
    ],
)
def test_a_template_compiles_unmodified(notebook, signature, language):
    notebook.define_op(signature)
    notebook.run_cell("alias = Mine; del Mine")
    source = notebook.send_request("generate_template", language=language)["result"]
    notebook.run_cell(source, "template")
    assert notebook.result.success, source
    (kernel,) = notebook.kernels.values()
    assert (kernel["language"], kernel["build"], kernel["cell"]) == (language, "built", "template")
    assert (
        kernel["name"] + "2"
        in notebook.send_request("generate_template", language=language)["result"]
    )


def test_a_redefinition_moves_the_op_but_not_its_other_kernels(notebook):
    notebook.define_op("(x: Float[...]) -> Float[...]", cell="first")
    notebook.run_cell("%%kernel Mine\nKERNEL { *out = x; }", "native")
    notebook.define_op("(x: Float[...]) -> Float[...]", cell="second")
    assert (notebook.op["cell"], notebook.kernels["c"]["cell"]) == ("second", "native")


def test_results_become_stale_when_a_captured_value_changes(notebook):
    notebook.define_op("(x: Float32[...], *, k: float) -> Float32[...]", "return x * 2")
    notebook.run_cell("GAIN = 2\n@Mine.kernel\ndef fast(x):\n    return x * GAIN")
    assert "Mine.benchmark(...)" in notebook.send_request("benchmark_op")["error"]
    notebook.run_cell("Mine([1], k=1)")
    assert "fast agrees with numpy" in notebook.send_request("check_op")["result"]
    notebook.send_request("benchmark_op")
    fast = notebook.kernels["fast"]
    assert fast["check"] == {"failure": None, "isStale": False} and not fast["timing"]["isStale"]
    notebook.run_cell("GAIN = 3")
    fast = notebook.kernels["fast"]
    assert fast["build"] == "stale" and fast["check"]["isStale"] and fast["timing"]["isStale"]
    assert not notebook.kernels["numpy"]["timing"]["isStale"]


def test_an_error_in_a_later_specialization_has_a_diagnostic(notebook):
    notebook.define_op("(x: Float[...]) -> Float[...]")
    notebook.run_cell(
        '%%kernel Mine\nKERNEL {\n  _Static_assert(sizeof(T) == 4, "no");\n  *out = x;\n}'
    )
    (diagnostic,) = notebook.run_cell("Mine(np.ones(2))")["diagnostics"]
    assert "_Static_assert" in diagnostic["source"].split("\n")[diagnostic["line"] - 1]
    assert [error["name"] for error in notebook.op["compileErrors"]] == ["c"]


def get_marked_text(diagnostic):
    line = diagnostic["source"].split("\n")[diagnostic["line"] - 1]
    return line[diagnostic["column"] - 1 :] if diagnostic["column"] else line.strip()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("@Mine.kernel\ndef f(x, out):\n    é = 1; out[0] = nope", ["nope"]),
        (
            "@Mine.kernel\ndef f(x, out):\n    out[0] = helper(x[0])",
            ["nope * v", "out[0] = helper(x[0])"],
        ),
        ("@Mine.kernel\ndef f(x, out):\n    é = 1; out[0] = np.sqrtt(é)", ["sqrtt(é)"]),
        ("@Mine.kernel\ndef f(x, out):\n    out[0] = x.nope", ["out[0] = x.nope"]),
        ("@Mine.kernel(\n)\ndef é(x, out, *,\n      é_by):\n    pass", ["é_by):"]),
        ("@Mine.kernel\ndef é(x, out, byy):\n    pass", ["byy):"]),
        ("@Mine.kernel\ndef é(out, x):\n    pass", ["out, x):"]),
        ("@Mine.kernel\ndef f(x):\n    pass", ["def f(x):"]),
        ("@Mine.kernel\ndef f(x, out):\n    pass", ["out):"]),
        ("@Mine.kernel\ndef f(x, out):\n    out = x * 2", ["out = x * 2"]),
        ("def s(byy): ...\n@Mine.kernel(setup=s)\ndef f(x, out): ...", ["byy): ..."]),
        ("\n\n@Mine.kernel\ndef f(x, out):\n    é = '漢😀' $ 1", ["$ 1"]),
        ("%%kernel Mine\nKERNEL {\n\t/* é漢😀 */ out[0] = nope;\n}", ["nope;"]),
    ],
)
def test_a_diagnostic_is_at_the_faulty_token(notebook, cell, expected):
    notebook.define_op('(x: Float32["n"], *, by: float = 1.0) -> Float32["n"]')
    notebook.run_cell("def helper(v):\n    w = '漢😀'\n    return nope * v")
    assert list(map(get_marked_text, notebook.run_cell(cell)["diagnostics"])) == expected


def test_a_compile_error_lasts_until_its_cell_runs_again_or_it_is_removed(notebook):
    def get_error_names():
        return [error["name"] for error in notebook.op["compileErrors"]]

    notebook.define_op("(x: Float32[...]) -> Float32[...]")
    notebook.run_cell("%%kernel Mine --name first\nKERNEL { nope; }", "a")
    notebook.run_cell("%%kernel Mine --name other\nKERNEL { nope; }", "b")
    notebook.run_cell("%%kernel Mine --name second\nKERNEL { nope; }", "a")
    assert get_error_names() == ["other", "second"]
    notebook.run_cell("%%kernel Mine --name third\nKERNEL { *out = x; }", "a")
    assert get_error_names() == ["other"]
    notebook.send_request("remove_kernel", kernel="other")
    assert not get_error_names() and list(notebook.kernels) == ["third"]


def test_tuning_records_a_check_and_the_timings_of_its_largest_size(notebook):
    notebook.define_op("(x: Float32[...]) -> Float32[...]", "return x")
    notebook.run_cell("tuning = Mine.tune(np.ones(8, np.float32), sizes=[4, 32])")
    reference = notebook.kernels["numpy"]
    assert notebook.op["isTuned"] and reference["check"] == {"failure": None, "isStale": False}
    assert reference["timing"]["case"].startswith("[32]")


@pytest.mark.parametrize(
    ("cell", "frames"),
    [
        ("%%kernel Mine\nKERNEL { *out = y; }", []),
        ("def f():\n    Mine()\nf()", ["  Line 3\n    f()", "  Line 2, in f\n    Mine()"]),
    ],
)
def test_a_traceback_has_only_lines_that_the_user_wrote(notebook, cell, frames):
    notebook.define_op("(x: Float[...]) -> Float[...]")
    notebook.run_cell(cell)
    assert notebook.result.error_in_exec._render_traceback_()[:-1] == frames
