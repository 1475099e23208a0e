import onnx
import pytest

from ortlab.graph.source import read_model
from ortlab.graph.validation import find_validation_issues
from tests.graph.support import parse_model

BRANCHES = (
    "<then_branch = t () => (float a) {{ {} }}, else_branch = e () => (float b) {{ b = Neg(x) }}>"
)


def find_issues(nodes):
    model = read_model(parse_model(f"g (float x, bool c) => (float y) {{ {nodes} }}")).proto
    return [
        (issue.kind, sorted(issue.nodes), issue.tensor) for issue in find_validation_issues(model)
    ]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Neg(t) t = Neg(x)", []),
        ("y = Clip(x, , x)", []),
        ("y = If(c)" + BRANCHES.format("a = Abs(x)"), []),
        ("u = Abs(x) t = Add(u, y) y = Neg(t)", [("cycle", [1, 2], None)]),
        ("y = Add(x, y)", [("cycle", [0], None)]),
        ("t = Neg(y) y = If(c)" + BRANCHES.format("a = Abs(t)"), [("cycle", [0, 1], None)]),
        ("t = Neg(ghost) y = Add(t, ghost)", [("dangling", [0, 1], "ghost")]),
        ("y = If(c)" + BRANCHES.format("a = Abs(b)"), [("dangling", [0], "b")]),
        ("t = Neg(x)", [("dangling", [], "y")]),
        ("y = Neg(x) y = Abs(x)", [("duplicate tensor", [0, 1], "y")]),
        ("x = Neg(x) y = Abs(x)", [("duplicate tensor", [0], "x")]),
        ("[n] t = Neg(x) [n] y = Abs(t)", [("duplicate node", [0, 1], None)]),
    ],
)
def test_structural_errors_are_read_and_located(nodes, expected):
    assert find_issues(nodes) == expected


def test_messages_name_the_nodes():
    model = parse_model("g (float x) => (float y) { [first] t = Add(x, y) y = Neg(t) }")
    (issue,) = find_validation_issues(model)
    assert "Add node 'first'" in str(issue)
    assert "the Neg node that makes 'y'" in str(issue)


def test_a_recursive_function_and_a_missing_header():
    model = onnx.parser.parse_model(
        'g (float x) => (float y) { y = my.F(x) } <domain: "my"> F (a) => (b) { b = my.F(a) }'
    )
    assert [issue.kind for issue in find_validation_issues(model)] == ["cycle", "opset"]


def test_a_long_cycle_gets_a_short_message():
    model = parse_model("g (float x) => (float t0) {}")
    for i in range(5000):
        model.graph.node.add(op_type="Neg", input=[f"t{(i + 1) % 5000}"], output=[f"t{i}"])
    (issue,) = find_validation_issues(model)
    assert len(issue.nodes) == 5000
    assert len(issue.message) < 400
