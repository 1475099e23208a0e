"""A compiled kernel is rebuilt when a captured value changes, for every access path."""

import itertools
import textwrap

import numpy as np
import pytest

import ortlab
from ortlab.compiler.frontend.captures import Captures
from tests.deployment.support import run_exported

PRELUDE = """
import collections, contextvars, dataclasses, functools, io, os, sys, types
import numpy as np
from ortlab import Float32

class Settings:
    offset = 0.0
    def __init__(self):
        self.gain = 2.0
    @property
    def total(self):
        return self.gain + self.offset
    def get_gain(self):
        return self.gain
    @classmethod
    def get_offset(cls):
        return cls.offset
    def __call__(self):
        return self.gain

class Derived(Settings):
    pass

@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 2.0

class AttributeDict(dict):
    __getattr__ = dict.__getitem__

def read_gain(source):
    return source.gain

def get_default(gain=2.0, *, offset=0.0):
    return gain + offset

config, derived, slotted = Settings(), Derived(), Slotted()
nested = {"layers": [types.SimpleNamespace(gain=2.0)]}
gains, table, index = [2.0], np.full((2, 2), 2.0), 0
module = types.ModuleType("module")
module.gain, module.gains = 2.0, [2.0]
"""
# The expression is 2 before the statement, and 10 after it: (definitions, expression, statement).
KERNEL_CASES = [
    ("", "gains[0]", "gains[0] = 10.0"),
    ("rows = ([1.0, 2.0],)", "rows[0][1]", "rows[0][1] = 10.0"),
    ("", "module.gains[0]", "module.gains[0] = 10.0"),
    ("", "read_gain(module)", "module.gain = 10.0"),
    ("", "get_default()", "get_default.__defaults__ = (10.0,)"),
    ("", "get_default()", "get_default.__kwdefaults__['offset'] = 8.0"),
    ("", "table[1, 0]", "table[1, 0] = 10"),
]
REFERENCE_CASES = [
    *KERNEL_CASES,
    ("", "config.gain", "config.gain = 10.0"),
    ("", "config.total", "config.offset = 8.0"),
    ("", "derived.total", "Settings.offset = 8.0"),
    ("", "derived.total", "Derived.offset = 8.0"),
    ("", "config.get_gain()", "Settings.get_gain = lambda self: 10.0"),
    ("", "(2 + Derived.get_offset())", "Settings.offset = 8.0"),
    ("", "Settings().total", "Settings.offset = 8.0"),
    ("", "config()", "config.gain = 10.0"),
    ("", "read_gain(slotted)", "slotted.gain = 10.0"),
    ("", "dataclasses.astuple(slotted)[0]", "slotted.gain = 10.0"),
    ("name = 'gain'", "getattr(config, name)", "config.gain = 10.0"),
    ("", "getattr(config, 'extra', 2.0)", "config.extra = 10.0"),
    ("", "nested['layers'][0].gain", "nested['layers'][0].gain = 10.0"),
    ("", "nested['layers'][index].gain", "nested['layers'][0].gain = 10.0"),
    ("", "nested.get('gain', 2.0)", "nested['gain'] = 10.0"),
    ("", "sum(gains)", "gains.append(8.0)"),
    ("", "table[index].mean()", "table[0] = 10"),
    ("", "table.shape[0]", "table = np.zeros(10)"),
    ("values = AttributeDict(gain=2.0)", "values.gain", "values['gain'] = 10.0"),
    ("values = collections.UserDict(gain=2.0)", "values['gain']", "values['gain'] = 10.0"),
    ("get = functools.partial(read_gain, config)", "get()", "config.gain = 10.0"),
    ("get = config.get_gain", "get()", "config.gain = 10.0"),
    ("get = nested.get", "get('gain', 2.0)", "nested['gain'] = 10.0"),
    ("get = (lambda captured: lambda: captured.gain)(config)", "get()", "config.gain = 10.0"),
    ("get = lambda captured=config: captured.gain", "get()", "config.gain = 10.0"),
    ("gain = contextvars.ContextVar('gain', default=2.0)", "gain.get()", "gain.set(10.0)"),
    ("read_gain.gain = 2.0", "read_gain(read_gain)", "read_gain.gain = 10.0"),
    ("", "float(os.getenv('CAPTURED_GAIN', 2))", "os.environ['CAPTURED_GAIN'] = '10'"),
    (
        "sys.modules['captured_module'] = module\n"
        "def get():\n    from captured_module import gain\n    return gain",
        "get()",
        "module.gain = 10.0",
    ),
]
X = np.ones(1, np.float32)
op_numbers = itertools.count()


@pytest.fixture(autouse=True)
def restore_environment(monkeypatch):
    monkeypatch.setenv("CAPTURED_GAIN", "2")


def define_op(definitions, expression):
    namespace = {"__name__": "script"}
    reference = f"def reference(x: Float32[...]) -> Float32[...]:\n    return x * {expression}"
    exec("\n".join([PRELUDE, textwrap.dedent(definitions), reference]), namespace)
    return ortlab.op(name=f"Captured{next(op_numbers)}")(namespace["reference"]), namespace


@pytest.mark.parametrize(("definitions", "expression", "statement"), REFERENCE_CASES)
def test_compiled_reference_detects_change(definitions, expression, statement):
    op, namespace = define_op(definitions, expression)
    op.compile()
    assert op(X).item() == 2
    assert not Captures(namespace["reference"], contents=True).is_rebound()
    exec(statement, namespace)
    assert op(X).item() == 10


@pytest.mark.parametrize(("definitions", "expression", "statement"), KERNEL_CASES)
def test_kernel_detects_change(definitions, expression, statement):
    op, namespace = define_op(definitions, expression)
    op.kernel(eval(f"lambda x: x * {expression}", namespace))
    assert op(X).item() == 2
    exec(statement, namespace)
    assert op(X).item() == 10


def test_setup_reruns_after_change_but_not_after_its_own_side_effects():
    op, namespace = define_op(
        """
        counts = {"setup": 0, "teardown": 0}
        def setup():
            counts["setup"] += 1
            yield config.total
            counts["teardown"] += 1
        """,
        "1",
    )
    op.kernel(setup=namespace["setup"])(lambda x, *, state: x * state)
    assert op(X).item() == 2
    namespace["config"].gain = 10.0
    assert [op(X).item() for _ in range(4)] == [10] * 4
    assert namespace["counts"]["setup"] == 2


@pytest.mark.parametrize("expression", ["config.total", "config.weights[3]"])
def test_unread_data_is_not_compared(expression):
    _, namespace = define_op("config.weights = np.ones(1000)", expression)
    captures = Captures(namespace["reference"], contents=True)
    namespace["config"].weights[4] = 0
    assert not captures.is_rebound()


def test_export_does_not_use_stale_value(tmp_path):
    op, namespace = define_op("stream = io.StringIO('2')", "float(stream.getvalue())")
    op.compile()
    namespace["stream"].write("10")
    assert run_exported(ortlab.export([op], tmp_path / "libgain.so"), op, X) == 10
    namespace["stream"].write("text")
    with pytest.raises(ortlab.OrtlabError, match="could not convert string to float"):
        ortlab.export([op], tmp_path / "libstale.so")
