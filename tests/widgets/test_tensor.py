import json
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ortlab.errors import OrtlabError
from ortlab.verify import values
from ortlab.verify.comparator import compute_difference, compute_distance
from ortlab.widgets import rpc
from ortlab.widgets.tensor.downsampling import downsample_plane
from ortlab.widgets.tensor.service import TensorService
from ortlab.widgets.tensor.summary import compute_histogram, summarize_tensor
from ortlab.widgets.tensor.view import TensorView

MODES = ["heatmap", "line", "image", "grid"]
ELEMENT_TYPES = [
    onnx.helper.tensor_dtype_to_np_dtype(number) for number in onnx.helper.get_all_tensor_dtypes()
]
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
ANY_ARRAY = arrays.arrays(
    st.sampled_from(["f2", "f4", "f8", ">f4", "i1", "i8", "u8", "?", "c8", "U3", "S3"]), SHAPES
)


def make_view(array):
    return TensorView(TensorService({"": array}))


def render_all_modes(array):
    """Yield the default window in each mode, after a round trip through strict JSON."""
    service = TensorService({"": array})
    initial_state = json.loads(rpc.dispatch_request(service, "get_initial_state", {})[0])["tensor"]
    for mode in MODES if array.size else []:
        window = {**initial_state["window"], "mode": mode}
        rpc.dispatch_request(
            service, "probe_element", {"name": "", "window": window, "shown": None}
        )
        yield json.loads(
            rpc.dispatch_request(service, "render_window", {"name": "", "window": window})[0]
        )


@pytest.mark.parametrize(
    ("array", "line"),
    [
        (
            np.array([[1, 0, np.nan], [-np.inf, 5, 2]], "f4"),
            "float32[2, 3]: 0 to 5, mean 2, std 1.87, 1 zero, 1 NaN, 1 infinite",
        ),
        (
            np.array([10000.01, 10000.03]),
            "float64[2]: 10000.01 to 10000.03, mean 10000.02, std 0.01, 0 zero, 0 NaN, 0 infinite",
        ),
        (
            np.array([-3000.0, 8999]),
            "float64[2]: -3000 to 8999, mean 3000, std 6000, 0 zero, 0 NaN, 0 infinite",
        ),
        (np.array(3.5), "float64[]: value 3.5, 0 zero, 0 NaN, 0 infinite"),
        (np.zeros((0, 3), "i4"), "int32[0, 3]: empty"),
        (np.full(2, np.nan, "f2"), "float16[2]: 0 zero, 2 NaN, 0 infinite"),
        (np.array([True, False, True]), "bool[3]: 2 true, 1 false"),
        (np.array(["", "héllo"], object), "string[2]: 0 to 5 characters, 1 empty"),
        (
            np.array([-8, 7], ml_dtypes.int4),
            "int4[2]: -8 to 7, mean -0.5, std 7.5, 0 zero, 0 NaN, 0 infinite",
        ),
        (
            np.array([-1.5e308, 1.5e308]),
            "float64[2]: -1.5e+308 to 1.5e+308, mean 0, std 1.5e+308, 0 zero, 0 NaN, 0 infinite",
        ),
    ],
)
def test_the_repr_is_the_summary(array, line):
    assert repr(make_view(array)) == line


def test_rounding_noise_in_the_mean_is_omitted_from_the_repr():
    centered = np.array([-3.0, 3.0])
    assert len({str(summarize_tensor(centered + noise)) for noise in (-1e-9, 0, 3e-8)}) == 1


@given(
    arrays.arrays("f4", SHAPES, elements=st.floats(-1e6, 1e6, width=32) | st.just(np.nan)),
    st.integers(1, 9),
    st.booleans(),
)
def test_statistics_match_numpy_for_any_chunk_size(array, chunk_size, is_transposed):
    array = array.T if is_transposed else array
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "CHUNK_SIZE", chunk_size)
        summary = summarize_tensor(array)
    finite = array[np.isfinite(array)].astype("f8")
    assert (summary.nans, summary.zeros) == (np.isnan(array).sum(), (array == 0).sum())
    if summary.nans:
        assert list(summary.indices["nan"]) == np.argwhere(np.isnan(array))[0].tolist()
    if finite.size:
        assert array[summary.indices["low"]] == summary.low == finite.min()
        assert array[summary.indices["high"]] == summary.high == finite.max()
        tolerances = {"rel": 1e-4, "abs": 1e-6 * np.abs(finite).max()}
        assert summary.mean == pytest.approx(finite.mean(), **tolerances)
        assert summary.std == pytest.approx(finite.std(), **tolerances)
        assert sum(compute_histogram(array, summary)["counts"]) == finite.size


def test_a_small_spread_far_from_zero_is_measured():
    array = (1e4 + np.random.default_rng(0).normal(0, 0.01, 300_000)).astype("f4")
    assert summarize_tensor(array).std == pytest.approx(array.astype("f8").std(), rel=1e-3)


def test_an_outlier_does_not_collapse_the_histogram_into_one_bin():
    array = np.append(np.random.default_rng(0).normal(size=5000), 1e9)
    histogram = compute_histogram(array, summarize_tensor(array))
    assert histogram["open"] == (False, True)
    assert histogram["counts"][-1] == 1
    assert np.count_nonzero(histogram["counts"]) > 20


def test_integers_get_a_bin_each():
    array = np.array([3, 5, 5, 6])
    assert compute_histogram(array, summarize_tensor(array))["counts"] == [1, 0, 2, 1]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_every_onnx_element_type_renders_in_every_mode(dtype):
    array = np.array([[1, 1, 1], [1, 1, 1]]).astype(str if dtype.kind == "O" else dtype)
    *_, grid = render_all_modes(array.astype(dtype))
    assert grid["cells"] == [[str(array[0, 0])] * 3] * 2
    assert make_view(array)._repr_mimebundle_()[0]["image/png"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(ANY_ARRAY)
def test_any_array_renders_in_every_mode(array):
    assert [rendering["mode"] for rendering in render_all_modes(array)] == (
        MODES if array.size else []
    )


@given(
    st.tuples(st.integers(1, 200), st.integers(1, 200)),
    st.tuples(st.integers(2, 9), st.integers(2, 9)),
    st.sampled_from([np.nan, np.inf, -np.inf, 1e6, -1e6, 0.0]),
    st.sampled_from("CF"),
    st.data(),
)
def test_downsampling_preserves_a_nan_or_an_outlier(shape, max_shape, outlier, order, data):
    plane = np.asarray(1000 + np.random.default_rng(0).normal(size=shape), "f4", order=order)
    i, j = (data.draw(st.integers(0, size - 1)) for size in shape)
    plane[i, j] = outlier
    blocks = downsample_plane(plane, *max_shape)
    assert all(size <= limit for size, limit in zip(blocks.low.shape, max_shape, strict=True))
    extreme = blocks.select_extremes()[i // blocks.steps[0], j // blocks.steps[1]]
    np.testing.assert_equal(extreme, outlier)


@pytest.mark.parametrize(
    ("shape", "mode", "axes"),
    [
        ((1, 3, 64, 48), "image", (2, 3, 1)),
        ((64, 48, 4), "image", (0, 1, 2)),
        ((1, 16000), "line", (None, 1, None)),
        ((2, 12, 9, 9, 1), "heatmap", (2, 3, None)),
        ((2, 3), "grid", (0, 1, None)),
    ],
)
def test_the_default_mode_suits_the_shape(shape, mode, axes):
    window = TensorService({"": np.zeros(shape)}).describe_tensor("")["window"]
    assert (window["mode"], (window["row"], window["column"], window["channel"])) == (mode, axes)


def test_a_window_is_the_slice_that_it_names():
    array = np.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5) + 2**62
    window = {
        "mode": "grid",
        "cursor": [1, 0, 2, 0],
        "row": 3,
        "column": 1,
        "rows": [1, 4],
        "columns": [0, 2],
    }
    cells = TensorService({"": array}).render_window("", window)["cells"]
    assert cells == array[1, 0:2, 2, 1:4].T.astype(str).tolist()


def test_a_probe_finds_the_element_that_a_block_is_drawn_as():
    array = np.zeros((9, 9), "f4")
    array[4, 7], array[5, 5] = 0.1, np.nan
    window = {
        "mode": "heatmap",
        "cursor": [0, 0],
        "row": 0,
        "column": 1,
        "rows": [3, 6],
        "columns": [5, 9],
    }
    probe = TensorService({"": array}).probe_element
    assert probe("", window, str(float(array[4, 7]))) == {"index": [4, 7], "text": "0.1"}
    assert probe("", window, "NaN") == {"index": [5, 5], "text": "nan"}


def test_an_image_keeps_its_colors_and_marks_a_nan():
    image = np.zeros((3, 40, 50), "f4")
    image[0], image[1, 7, 9] = 1, np.nan
    colors = TensorService({"": image}).describe_tensor("")["rendering"]["colors"]
    assert colors[0, 0].tolist() == [255, 0, 0]
    assert colors[7, 9].tolist() == [255, 0, 255]


@pytest.mark.parametrize("shape", [(16384, 16384), (2**28,), (3, 8192, 10923), (2**26, 4)], ids=str)
def test_a_gigabyte_opens_with_under_a_megabyte_sent_and_no_copy(shape):
    array = np.zeros(shape, "f4")  # Untouched pages take no memory.
    array.flat[-5] = np.nan
    tracemalloc.start()
    initial_state = TensorService({"": array}).get_initial_state()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(map(len, rpc.encode_message(initial_state))) < 1_000_000
    assert peak < 50_000_000
    assert initial_state["tensor"]["indices"]["nan"] == np.unravel_index(array.size - 5, shape)


@pytest.mark.parametrize("shape", [(500, 700), (3, 500, 700), (90_000,)], ids=str)
def test_the_static_image_is_small_and_deterministic(shape):
    array = np.random.default_rng(0).normal(size=shape)
    first, second = (make_view(array)._repr_mimebundle_()[0]["image/png"] for _ in range(2))
    assert first == second
    assert len(first) < 60_000


def test_a_difference_is_zero_where_both_agree_and_exact_for_large_integers():
    a, b = np.array([np.nan, np.inf, 1, 1]), np.array([np.nan, np.inf, 3, np.nan])
    np.testing.assert_equal(compute_difference(a, b), [0, 0, 2, np.nan])
    assert compute_difference(np.array([2**62, 5]), np.array([2**62 + 1, -5])).tolist() == [1, -10]
    assert compute_difference(np.uint8([200]), np.uint8([1])).tolist() == [-199]
    assert compute_difference(np.array(["a", "b"]), np.array(["a", "c"])).tolist() == [0, 1]
    with pytest.raises(OrtlabError, match=r"float64\[4\] from float64\[3\]"):
        compute_difference(a, b[:3])


def test_a_mask_does_not_hide_the_error_of_other_elements():
    a = np.array([1, 1, -3e38, -3e38], "f4")
    b = np.array([1, 1.5, -3e38, -3e38], "f4")
    assert compute_distance(a, b) == (0.5, 0.25, (1,))


@given(ANY_ARRAY)
def test_an_array_has_zero_distance_from_itself(array):
    assert compute_distance(array, array.copy()) == (0, 0, None)
