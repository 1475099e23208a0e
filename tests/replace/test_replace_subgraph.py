import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, OrtlabError, Region
from tests.replace.support import assert_same_outputs, count_op_types, parse_model, random_normal
from tests.support import download_minilm

op = ortlab.op(domain="test.by_example")


@op
def Snake(x: Float[...], alpha: Float[...]) -> Float[...]:
    return x + np.sin(alpha * x) / alpha


@op
def Snake2(x: Float[...]) -> Float[...]:
    return x + np.sin(2 * x) / 2


@op
def Centre(x: Float[..., "n"]) -> Float[..., "n"]:
    return x - x.mean(-1, keepdims=True)


@op
def SinCos(x: Float[...]) -> tuple[Float[...], Float[...]]:
    return np.sin(-x), np.cos(-x)


def format_snake(x, alpha, y, swap=False):
    scaled, total = ((x, alpha), (f"{y}_d", x)) if swap else ((alpha, x), (x, f"{y}_d"))
    return (
        f"{y}_m = Mul({', '.join(scaled)})  {y}_s = Sin({y}_m)  {y}_d = Div({y}_s, {alpha})  "
        f"[{y}_add] {y} = Add({', '.join(total)}) "
    )


def make_model(nodes, outputs="y"):
    declared = ", ".join(f"float[A, B] {name}" for name in outputs.split())
    constants = "<float two = {2}, float also_two = {2}, float three = {3}>"
    return parse_model(f"g (float[3, 4] x) => ({declared}) {constants} {{ {nodes} }}")


X = random_normal(3, 4)
EXAMPLE = Region(["x"], ["a"])


def test_operands_in_either_order_and_equal_constants(capsys):
    model = make_model(
        format_snake("x", "two", "a") + format_snake("a", "also_two", "y", swap=True)
    )
    edited = ortlab.replace(model, EXAMPLE, Snake2)
    assert_same_outputs(model, edited, x=X)
    assert count_op_types(edited) == {"Snake2": 2}
    assert [tensor.name for tensor in edited.graph.initializer] == ["three"]
    assert capsys.readouterr().out == "Replaced 2 places of 4 nodes with Snake2.\n"


@pytest.mark.parametrize("region", [EXAMPLE, Region(["x", "two"], ["a"])])
def test_constants_that_differ_become_inputs(region):
    model = make_model(
        format_snake("x", "two", "a")
        + "k = Constant<value_float = 5.0>()"
        + format_snake("a", "k", "y", True)
    )
    edited = ortlab.replace(model, region, Snake)
    assert_same_outputs(model, edited, x=X)
    assert count_op_types(edited) == {"Snake": 2, "Constant": 1}


def test_a_candidate_with_a_different_constant_is_reported(capsys):
    model = make_model(format_snake("x", "two", "a") + format_snake("a", "three", "y"))
    edited = ortlab.replace(model, EXAMPLE, Snake2)
    assert_same_outputs(model, edited, x=X)
    report = capsys.readouterr().out
    assert "Replaced 1 place" in report
    assert "at Add node 'y_add'" in report
    assert "constant 'three' (3.) where the example has 'two' (2.)" in report


def test_only_the_constants_that_differ_are_promoted(capsys):
    @op
    def Affine(x: Float[...], shift: Float[...]) -> Float[...]:
        return 2 * x + shift

    nodes = "p = Mul(x, two) a = Add(p, also_two) q = Mul(two, a) y = Add({}, q)"
    model = make_model(nodes.format("three"))
    assert_same_outputs(model, ortlab.replace(model, EXAMPLE, Affine), x=X)
    assert "shift = 'also_two'" in capsys.readouterr().out
    with pytest.raises(OrtlabError, match="none differ between places"):
        ortlab.replace(make_model(nodes.format("two")), EXAMPLE, Affine)


def test_an_overridable_initializer_is_not_a_constant():
    model = make_model(format_snake("x", "two", "a") + format_snake("a", "also_two", "y"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("also_two", 1, []))
    edited = ortlab.replace(model, EXAMPLE, Snake2)
    assert_same_outputs(model, edited, x=X, also_two=np.array(7, np.float32))


def test_tensors_with_external_consumers_are_kept(capsys):
    model = make_model(
        format_snake("x", "two", "a") + format_snake("a", "two", "b") + "y = Add(b, b_m)", "y a_s"
    )
    edited = ortlab.replace(model, EXAMPLE, Snake2)
    assert_same_outputs(model, edited, x=X)
    assert count_op_types(edited) == {"Snake2": 2, "Mul": 2, "Sin": 1, "Add": 1}
    assert "Kept 3 nodes that others still read" in capsys.readouterr().out


@pytest.mark.parametrize("region", [EXAMPLE, Region(["a"], ["p"])])
@pytest.mark.parametrize("condition", [0, 1])
def test_matches_and_consumers_in_subgraphs(region, condition):
    model = make_model(f"""{format_snake("x", "two", "a")}
        c = Constant<value = bool {{{condition}}}>()
        y = If(c) <then_branch = t () => (float[3, 4] p) {{ {format_snake("a", "also_two", "p")} }},
                   else_branch = e () => (float[3, 4] q) {{ q = Neg(a_m) }}>""")
    edited = ortlab.replace(model, region, Snake2)
    assert_same_outputs(model, edited, x=X)
    assert count_op_types(edited) == {"Snake2": 2, "Mul": 1, "Constant": 1, "If": 1, "Neg": 1}
    assert [tensor.name for tensor in edited.graph.initializer] == ["two", "three"]


def test_axes_match_after_normalization(capsys):
    model = make_model("""
        last = Constant<value_ints = [-1]>()  m = ReduceMean(x, last)  a = Sub(x, m)
        one = Constant<value_ints = [1]>()  n = ReduceMean<keepdims = 1>(a, one)  b = Sub(a, n)
        zero = Constant<value_ints = [0]>()  o = ReduceMean(b, zero)  c = Sub(b, o)
        p = ReduceMean(c, last)  y = Sub(p, c)""")
    edited = ortlab.replace(model, EXAMPLE, Centre)
    assert_same_outputs(model, edited, x=X)
    assert count_op_types(edited) == {"Centre": 2, "Constant": 2, "ReduceMean": 2, "Sub": 2}
    assert "has axes=[0] where the example has [-1]" in capsys.readouterr().out


def test_several_outputs_with_a_consumer_between_them():
    model = make_model("""n = Neg(x)  s = Sin(n)  early = Abs(s)  c = Cos(n)  a = Add(early, c)
        m = Neg(a)  d = Cos(m)  t = Sin(m)  y = Sub(t, d)""")
    edited = ortlab.replace(model, Region(["x"], ["s", "c"]), SinCos)
    assert_same_outputs(model, edited, x=X)
    assert [node.op_type for node in edited.graph.node] == ["SinCos", "Abs", "Add", "SinCos", "Sub"]


def test_one_output_of_a_node_whose_other_is_read():
    @op
    def NegTop(x: Float["m", "n"]) -> Float["m", "n // 2"]:
        return -x[:, : x.shape[1] // 2]

    model = make_model("n = Neg(x)  a, b = Split<axis = 1, num_outputs = 2>(n)  y = Mul(a, b)")
    assert_same_outputs(model, ortlab.replace(model, EXAMPLE, NegTop), x=X)


def test_overlapping_matches_are_replaced_once():
    @op
    def SinSin(x: Float[...]) -> Float[...]:
        return np.sin(np.sin(x))

    model = make_model("p = Sin(x) a = Sin(p) q = Sin(a) r = Sin(q) y = Sin(r)")
    edited = ortlab.replace(model, EXAMPLE, SinSin)
    assert_same_outputs(model, edited, x=X)
    assert count_op_types(edited) == {"SinSin": 2, "Sin": 1}


def test_the_order_of_operands_that_fits_the_signature_is_found():
    @op
    def Scale(x: Float["m", "n"], w: Float["n"]) -> Float["m", "n"]:
        return x * w

    model = parse_model(
        "g (float[3, 4] x, float[4] w) => (float[3, 4] y) { a = Mul(x, w) y = Mul(w, a) }"
    )
    edited = ortlab.replace(model, Region(["x", "w"], ["a"]), Scale)
    assert_same_outputs(model, edited, x=X, w=random_normal(4))
    assert count_op_types(edited) == {"Scale": 2}


def test_a_float_pattern_does_not_match_integers(capsys):
    @op
    def Ratio(a: ortlab.Number[...], b: ortlab.Number[...]) -> ortlab.Number[...]:
        return a / b

    model = make_model("a = Div(x, two) i = Shape(x) j = Div(i, i) y = Tile(a, j)")
    assert count_op_types(ortlab.replace(model, Region(["x", "two"], ["a"]), Ratio))["Div"] == 1
    assert "'i' is int64 where the example has float32" in capsys.readouterr().out


def test_no_match_shows_the_nearest_miss():
    @op
    def Cube(x: Float["a", "b", "c"]) -> Float["a", "b", "c"]:
        return x

    with pytest.raises(OrtlabError, match=r"nearest miss is at Add node 'y_add'.*'x' has rank 2"):
        ortlab.replace(make_model(format_snake("x", "two", "y")), Region(["x"], ["y"]), Cube)


def test_a_replacement_that_creates_a_cycle_raises():
    @op
    def Pair(x: Float[...], z: Float[...]) -> tuple[Float[...], Float[...]]:
        return -x, x + z

    model = make_model("n = Neg(x)  z = Abs(n)  y = Add(x, z)")
    with pytest.raises(OrtlabError, match="depend on its own output 'n'"):
        ortlab.replace(model, Region(["x", "z"], ["n", "y"]), Pair)


@pytest.mark.parametrize(
    ("inputs", "outputs", "cause"),
    [
        (["x"], ["ghost"], "No node of the model makes 'ghost'"),
        (["x"], ["y_add"], "name of a node"),
        (["ghost"], ["y"], "no tensor 'ghost'"),
        (["y_m"], ["y"], "not closed.*'x' is reached"),
        (["x", "three"], ["y"], "do not depend on its input 'three'"),
        (["x"], ["y", "y_s"], "2 outputs are too many"),
        (["x", "two"], ["y"], "2 inputs are too many"),
    ],
)
def test_an_invalid_region_raises(inputs, outputs, cause):
    with pytest.raises(OrtlabError, match=cause):
        ortlab.replace(make_model(format_snake("x", "two", "y")), Region(inputs, outputs), Snake2)


@settings(max_examples=25)
@given(st.data())
def test_random_graphs_keep_their_results(data):
    nodes, tensors, expected_count = format_snake("x", "two", "a"), ["x", "a", "a_m"], 1
    for index in range(data.draw(st.integers(1, 6))):
        name, (p, q) = f"t{index}", (data.draw(st.sampled_from(tensors)) for _ in range(2))
        text = format_snake(
            p, data.draw(st.sampled_from(["two", "three"])), name, data.draw(st.booleans())
        )
        mutation = data.draw(st.sampled_from([None, None, ("Sin(", "Cos("), ("Add(", "Sub(")]))
        nodes += (text.replace(*mutation) if mutation else text) + f"{name}_r = Sub({name}, {q}) "
        tensors += [name, f"{name}_s", f"{name}_r"]
        expected_count += mutation is None
    model = make_model(nodes, " ".join(tensors[5::3]))
    edited = ortlab.replace(model, EXAMPLE, Snake)
    assert count_op_types(edited)["Snake"] == expected_count
    assert_same_outputs(model, edited, x=X)


@pytest.mark.slow
def test_the_layer_norms_of_minilm(capsys):
    @op
    def LayerNorm(x: Float[..., "n"], weight: Float["n"], bias: Float["n"]) -> Float[..., "n"]:
        centered = x - x.mean(-1, keepdims=True)
        return centered / np.sqrt((centered**2).mean(-1, keepdims=True) + 1e-12) * weight + bias

    region = Region(["/embeddings/Add_1_output_0"], ["/embeddings/LayerNorm/Add_1_output_0"])
    edited = ortlab.replace(download_minilm(), region, LayerNorm)
    report = capsys.readouterr().out
    assert "Replaced 13 places of 9 nodes" in report
    assert "no longer makes" in report
    assert "ReduceMean" not in count_op_types(edited)
    ids = np.arange(1000, 1018).reshape(2, 9)
    assert_same_outputs(
        download_minilm(), edited, input_ids=ids, attention_mask=ids // ids, token_type_ids=0 * ids
    )


def test_a_random_tensor_is_not_drawn_twice():
    @op
    def Jitter(x: Float[...]) -> Float[...]:
        return x + np.random.default_rng().random(x.shape, x.dtype)

    model = make_model("r = RandomUniformLike(x)  a = Add(x, r)  y = Sub(a, r)")
    with pytest.raises(OrtlabError, match="'r' is read elsewhere"):
        ortlab.replace(model, EXAMPLE, Jitter)


def test_two_random_nodes_do_not_match_one():
    model = make_model(
        """p = RandomUniformLike(x)  q = RandomUniformLike(x)  a = Sub(p, q)
        r = RandomUniformLike(x)  y = Sub(r, r)""",
        "a y",
    )
    assert count_op_types(ortlab.replace(model, EXAMPLE, Snake2))["Snake2"] == 1


@pytest.mark.parametrize(
    ("node", "example", "other", "count"),
    [
        ("Flatten<axis={}>", 2, 0, 1),
        ("Slice<starts=[1, 0], ends=[3, 3], axes={}>", [0, 1], [1, 0], 1),
        ("ReduceSum<axes={}>", [0, 1], [1, 0], 2),
    ],
)
def test_axes_match_only_if_equivalent(node, example, other, count):
    @op
    def Any(x: Float) -> Float: ...

    body = f"a = {node.format(example)}(x)  y = {node.format(other)}(x)"
    model = parse_model(f"g (float[3, 4] x) => (float[?, ?] a, float[?, ?] y) {{ {body} }}", 9)
    assert count_op_types(ortlab.replace(model, EXAMPLE, Any))["Any"] == count


def test_an_attribute_that_is_nan_matches_itself():
    @op
    def Padded(x: Float["n"]) -> Float["n + 2"]:
        return np.pad(x, 1, constant_values=np.nan)

    pad = "Pad<pads=[1, 1], value=1.0>"
    model = parse_model(f"g (float[3] x) => (float[7] y) {{ a = {pad}(x)  y = {pad}(a) }}", 10)
    model.graph.node[0].attribute[1].f = np.nan
    edited = ortlab.replace(model, EXAMPLE, Padded)
    assert count_op_types(edited) == {"Padded": 1, "Pad": 1}
    assert_same_outputs(model, edited, x=random_normal(3))


def test_an_op_that_changes_a_rank_raises():
    @op
    def RowMean(x: Float[..., "n"]) -> Float[...]:
        return x.mean(-1)

    text = "g (float[3, 3] x) => (float[3, 3] y) { a = ReduceMean<axes=[-1]>(x)  y = Sub(x, a) }"
    for target in (EXAMPLE, "ReduceMean"):
        with pytest.raises(OrtlabError, match="'a' has rank 2, but the op gives 1"):
            ortlab.replace(parse_model(text, 17), target, RowMean)


def test_a_misspelled_name_gets_a_suggestion():
    model = make_model("[first] normed = Neg(x)  result = Sin(normed)", "result")
    for region, suggestion in (
        (Region("normd", "result"), "normed"),
        (Region("x", "reslt"), "result"),
    ):
        with pytest.raises(OrtlabError, match=f"Did you mean '{suggestion}'"):
            ortlab.replace(model, region, Snake2)
    with pytest.raises(OrtlabError, match="Did you mean 'first'"):
        Region.from_nodes(model, "frist")


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ("x",)), (10, ("x", "w"))])
def test_a_weight_that_feeds_can_override_is_an_input_of_its_region(ir_version, inputs):
    model = onnx.parser.parse_model(f"""<ir_version: {ir_version}, opset_import: ["": 17]>
        g (float[2] x, float[2] w = {{1, 2}}) => (float[2] y) {{ ["it"] y = Mul(x, w) }}""")
    view = ortlab.show(model)
    view.selection = ["it"]
    assert view.region == Region.from_nodes(model, "it") == Region(inputs, "y")
    assert "@ortlab.op" in str(ortlab.extract(model, view.region))
