"""Measures this machine's arithmetic rate and bandwidth, with ONNX Runtime's fastest kernels."""

import math
import os
import platform
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from ortlab.binding.devices import CPU
from ortlab.kernels.cache import get_or_build
from ortlab.profiling.timing import time_call

# Bandwidth is measured at working sets of 4**exponent bytes: 4 KiB to 256 MiB.
_MIN_EXPONENT, _MAX_EXPONENT = 6, 14
_MATRIX_SIZE = 384
_SAMPLING_SECONDS = 0.02
_MIN_SAMPLE_COUNT = 4
# A measurement whose median exceeds its minimum by this factor was disturbed by other processes.
_MAX_MEDIAN_RATIO = 1.5
_MIN_CPU_SHARE = 0.8
_DISTURBED_LIFETIME_SECONDS = 60
_STORED_LIFETIME_SECONDS = 7 * 86_400

Array = np.ndarray[Any, Any]


class _Measurement(NamedTuple):
    seconds: float
    expiry: float  # On the clock of `time.monotonic`. It is finite only for a disturbed one.


class _DisturbedMeasurement(Exception):
    """Returns a time through `get_or_build` without storing it."""


_measurements: dict[tuple[object, ...], _Measurement] = {}


class MachineLimits:
    """The limits for `thread_count` threads. Each is measured on first use, and cached on disk."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.is_disturbed = False  # Whether the machine was busy during a measurement in use.

    def get_peak_rate(self, arithmetic_type: str) -> float:
        """The operations per second of a matrix product whose operands are in the cache."""
        row_count = _MATRIX_SIZE * self.thread_count
        seconds = self._get_seconds(_create_product, arithmetic_type, row_count)
        return 2 * row_count * _MATRIX_SIZE**2 / seconds

    def get_transfer_seconds(self, byte_count: int) -> float:
        """The time of an addition that moves `byte_count` bytes, with the overhead of one node."""
        exponent = max(math.log(max(byte_count, 1), 4), _MIN_EXPONENT)
        lower, upper = (min(bound(exponent), _MAX_EXPONENT) for bound in (math.floor, math.ceil))
        times = [self._get_seconds(_create_addition, 4**index) for index in (lower, upper)]
        if exponent > _MAX_EXPONENT:
            return float(times[0] * byte_count / 4**_MAX_EXPONENT)
        return float(times[0] * (times[1] / times[0]) ** (exponent - lower))

    def _get_seconds(self, create_node: Callable[..., Any], *arguments: object) -> float:
        key = create_node.__name__, *arguments, self.thread_count
        if key not in _measurements or _measurements[key].expiry < time.monotonic():
            measure = partial(_measure_node, partial(create_node, *arguments), self.thread_count)
            _measurements[key] = _load_or_measure(key, measure)
        self.is_disturbed |= math.isfinite(_measurements[key].expiry)
        return _measurements[key].seconds


def _load_or_measure(key: object, measure: Callable[[], float]) -> _Measurement:
    machine = platform.node(), len(os.sched_getaffinity(0)), onnxruntime.__version__
    period = int(time.time() // _STORED_LIFETIME_SECONDS)
    try:
        _, content = get_or_build((key, machine, period), lambda: repr(measure()).encode())
    except _DisturbedMeasurement as disturbed:
        return _Measurement(disturbed.args[0], time.monotonic() + _DISTURBED_LIFETIME_SECONDS)
    return _Measurement(float(content), math.inf)


class _Benchmark(NamedTuple):
    op_type: str
    inputs: dict[str, Array]
    weights: dict[str, Array]
    output: Array


def _create_product(arithmetic_type: str, row_count: int) -> _Benchmark:
    shape, is_integer = (row_count, _MATRIX_SIZE), arithmetic_type == "int8"
    left = np.ones(shape, "uint8" if is_integer else arithmetic_type)
    right = np.ones((_MATRIX_SIZE, _MATRIX_SIZE), arithmetic_type)
    output = np.ones(shape, "int32" if is_integer else arithmetic_type)
    return _Benchmark(
        "MatMulInteger" if is_integer else "MatMul", {"a": left}, {"b": right}, output
    )


def _create_addition(byte_count: int) -> _Benchmark:
    left, right, output = np.ones((3, byte_count // 12), np.float32)
    return _Benchmark("Add", {"a": left, "b": right}, {}, output)


def _measure_node(create_benchmark: Callable[[], _Benchmark], thread_count: int) -> float:
    """Return the shortest time of one call, or raise it as a `_DisturbedMeasurement`."""
    benchmark = create_benchmark()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    model = _build_model(benchmark).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=CPU.providers)
    binding = session.io_binding()
    for name, array in benchmark.inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(benchmark.output))
    call = partial(session.run_with_iobinding, binding)
    call()
    samples: list[float] = []
    start, cpu_start = time.perf_counter(), time.thread_time()
    while len(samples) < _MIN_SAMPLE_COUNT or time.perf_counter() - start < _SAMPLING_SECONDS:
        samples.append(time_call(call))
    cpu_share = (time.thread_time() - cpu_start) / (time.perf_counter() - start)
    if cpu_share < _MIN_CPU_SHARE or np.median(samples) > _MAX_MEDIAN_RATIO * min(samples):
        raise _DisturbedMeasurement(min(samples))
    return min(samples)


def _build_model(benchmark: _Benchmark) -> onnx.ModelProto:
    def describe_array(name: str, array: Array) -> onnx.ValueInfoProto:
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, code, array.shape)

    graph = helper.make_graph(
        [helper.make_node(benchmark.op_type, ["a", "b"], ["y"])],
        "limit",
        [describe_array(name, array) for name, array in benchmark.inputs.items()],
        [describe_array("y", benchmark.output)],
        [numpy_helper.from_array(array, name) for name, array in benchmark.weights.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
