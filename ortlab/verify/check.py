"""`Op.check`: comparing every kernel of an op with its reference."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ortlab.binding import BatchRecorder, GuardPageConfig, SessionOverrides
from ortlab.binding.devices import CPU, CUDA
from ortlab.engine.loaded_session import LoadedSession
from ortlab.engine.single_op import OpInvocation
from ortlab.errors import CheckError, KernelError, OrtlabError, SignatureError
from ortlab.kernels.base import Kernel
from ortlab.kernels.tile_variant import TileVariant, format_tile, get_tile_candidates
from ortlab.registry import OpDefinition
from ortlab.registry.kernel_status import CheckRecord, get_kernel_versions
from ortlab.schema.element_types import get_element_type
from ortlab.schema.signature import expand_variadic
from ortlab.verify.block_sizes import list_block_sizes
from ortlab.verify.comparator import find_mismatch
from ortlab.verify.input_generator import CaseSpec, InputGenerator, has_no_empty_input
from ortlab.verify.values import Array, get_type_name

Outputs = list[Array]

_THREAD_COUNT = 4
_MIN_OVERLAPS = 100  # Pairs of concurrent batches to observe before a kernel counts as race-free.
_MAX_STRESS_RUNS = 400
_GPU_STRESS_RUNS = 20
_MAX_SHRINK_STEPS = 60
_MAX_CACHED_SESSIONS = 8
_MAX_PRINTED_ELEMENTS = 24

# The two guarded runs fill new outputs with bytes that read as NaN and as a small float.
_FILL_BYTES = {"end": 0xFF, "start": 0x3C}


@dataclass(frozen=True)
class CheckResult:
    passed: list[Kernel]
    failures: dict[str, str]  # Messages by kernel name.
    summary: str


def check_op(definition: OpDefinition, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    result = check_kernels(definition, inputs, keywords)
    if result.failures:
        raise CheckError("\n\n".join(result.failures.values()))
    return result.summary


def check_kernels(
    definition: OpDefinition, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> CheckResult:
    kernels, skip_notice = definition.get_runnable_kernels()
    if not kernels:
        raise CheckError(f"{definition.name} has no kernel to check. {skip_notice}".strip())
    has_inputs = bool(inputs) or not definition.signature.input_names.isdisjoint(keywords)
    example = OpInvocation.from_arguments(definition, inputs, keywords) if has_inputs else None
    with (
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        with definition.prefix_errors():
            attributes = example.attributes if example else keywords
            checker = _KernelChecker(InputGenerator(definition, example, attributes), kernels)
        result = checker.check_all()
    definition.status.checks = {
        name: CheckRecord(result.failures.get(name), get_kernel_versions(k, definition.reference))
        for name, k in kernels.items()
    }
    return replace(result, summary=f"{result.summary}; {skip_notice}") if skip_notice else result


class _Sample(NamedTuple):
    case: OpInvocation
    spec: CaseSpec | None  # None for the user's inputs.
    expected: Outputs


class _KernelChecker:
    """Each `_check_*` method returns a failure message, or None if the kernel passes."""

    def __init__(self, generator: InputGenerator, kernels: Mapping[str, Kernel]) -> None:
        self._generator, self._kernels = generator, kernels
        self._definition, self._example = generator.definition, generator.example
        self._base_generator = self._generator  # Its example is the base of the variations.
        cpu_first = sorted(kernels.values(), key=lambda kernel: kernel.device is not CPU)
        self._reference = self._definition.reference or cpu_first[0]
        self._sessions: dict[Any, LoadedSession] = {}
        self._rejections: list[str] = []
        self._is_constrained = False  # Whether the reference rejected a case with no empty input.
        self._stress_spec = self._generator.get_stress_spec()
        self._recorder = BatchRecorder(1024)
        self._unsplit_names: set[str] = set()  # Tiled dimensions that never spanned two blocks.

    def check_all(self) -> CheckResult:
        definition, reference, kernels = self._definition, self._reference, self._kernels
        samples = sorted(self._collect_samples(), key=lambda sample: sample.case.element_count)
        if not samples or (self._rejections and not samples[-1].case.element_count):
            cause = next(iter(self._rejections), f"{definition.name}: no case could be generated.")
            raise CheckError(f"{cause}\nNo generated input is valid; pass inputs to `check`.")
        results = {name: self._check_kernel(kernel, samples) for name, kernel in kernels.items()}
        failures = {name: failure for name, failure in results.items() if failure}
        summary = f"{definition.name}: {reference.name} keeps to the signature"
        if names := [name for name, kernel in kernels.items() if kernel is not reference]:
            verb = "agree" if len(names) > 1 else "agrees"
            summary = f"{definition.name}: {', '.join(names)} {verb} with {reference.name}"
        if unvaried := self._generator.find_unvaried_dimensions(s.case for s in samples):
            summary += f"; could not vary {', '.join(f'`{name}`' for name in unvaried)}"
        if unsplit := sorted(self._unsplit_names):
            summary += f"; could not exceed one block in {', '.join(f'`{n}`' for n in unsplit)}"
        passed = [kernel for name, kernel in kernels.items() if name not in failures]
        return CheckResult(passed, failures, summary)

    def _collect_samples(self) -> list[_Sample]:
        """Return the cases that the reference accepts, with its outputs."""
        specs = self._generator.list_specs()
        candidates = ([None] if self._example else []) + specs
        samples = list(filter(None, map(self._create_sample, candidates)))
        if not self._is_constrained:
            return samples
        if self._example:
            return samples + self._vary_base_case()
        # Values in [0, 1] are valid as indices, counts and probabilities.
        unit_specs = [replace(spec, values="unit") for spec in specs if spec.values == "uniform"]
        samples += filter(None, map(self._create_sample, unit_specs))
        cases = (case for case, spec, _ in samples if spec and spec.values in ("uniform", "unit"))
        if not (bases := list(filter(has_no_empty_input, cases))):
            return samples
        base = max(bases, key=lambda case: case.element_count)
        self._base_generator = InputGenerator(self._definition, base, base.attributes)
        return samples + self._vary_base_case()

    def _vary_base_case(self) -> list[_Sample]:
        """Change one property at a time in a valid case, preserving its constrained inputs."""
        base = self._base_generator.get_example_spec()
        names = base.preserved or frozenset()
        specs = {name: replace(base, preserved=names - {name}) for name in sorted(names)}
        probes = {name: self._create_sample(spec) for name, spec in specs.items()}
        constrained = frozenset(name for name, sample in probes.items() if sample is None)

        def sample_variation(spec: CaseSpec) -> _Sample | None:
            # A probe can pass by chance, so a rejected case is retried with all inputs preserved.
            should_retry = constrained != names and spec.values == "uniform"
            sample = self._create_sample(replace(spec, preserved=constrained))
            return sample or (self._create_sample(spec) if should_retry else None)

        if not self._create_sample(self._stress_spec):
            self._stress_spec, case = base, self._base_generator.generate_case(base)
            if case and case.element_count < (target := InputGenerator.STRESS_ELEMENTS):
                count = target * math.prod(base.loop) // max(case.element_count, 1) | 1
                enlarged = sample_variation(replace(base, loop=(count,)))
                self._stress_spec = (enlarged and enlarged.spec) or base
        variations = map(sample_variation, self._base_generator.list_variations())
        return list(filter(None, (*probes.values(), *variations)))

    def _generate_case(self, spec: CaseSpec) -> OpInvocation | None:
        generator = self._generator if spec.preserved is None else self._base_generator
        return generator.generate_case(spec)

    def _run_kernel(self, kernel: Kernel, case: OpInvocation, mode: str) -> Outputs:
        """`mode` is "serial", "parallel", or the side of the guard page: "start" or "end"."""
        key = kernel, mode, case.key
        if key not in self._sessions:
            if len(self._sessions) >= _MAX_CACHED_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
            threads = _THREAD_COUNT if mode == "parallel" else 1
            batch_count, recorder = (1, None) if threads == 1 else (8 * threads, self._recorder)
            guard = GuardPageConfig(mode, fill=_FILL_BYTES[mode]) if mode in _FILL_BYTES else None  # type: ignore[arg-type]
            self._sessions[key] = case.load_session(
                SessionOverrides({self._definition: kernel}, batch_count, recorder, guard),
                config={"session.intra_op.allow_spinning": "0"},
                intra_op_num_threads=threads,
            )
        return self._sessions[key].run(None, case.feeds)

    def _create_sample(self, spec: CaseSpec | None) -> _Sample | None:
        """Run the reference on a case. Return None if the case is outside the op's domain."""
        case = self._generate_case(spec) if spec else self._example
        reference = self._reference
        if case is None or not (self._definition.reference or _supports_case(reference, case)):
            return None
        if not self._definition.reference:  # An error is then a kernel bug, reported later.
            with contextlib.suppress(OrtlabError):
                return _Sample(case, spec, self._run_kernel(reference, case, "end"))
            return _Sample(case, spec, [])
        try:
            return _Sample(case, spec, self._run_kernel(reference, case, "serial"))
        except (KernelError, SignatureError) as error:
            # A reference may reject inputs. A wrong output shape is a failure, unless the op's
            # inputs are known to have constraints beyond the signature.
            has_constraints = self._example or self._definition.signature.shape_attributes
            if spec is None or (isinstance(error, SignatureError) and not has_constraints):
                raise CheckError(_format_failure(reference, case, spec, str(error))) from None
            self._rejections.append(str(error))
            self._is_constrained |= has_no_empty_input(case)
            return None

    def _check_kernel(self, kernel: Kernel, samples: list[_Sample]) -> str | None:
        if kernel is self._definition.reference:
            return None  # It produced the samples, and need not be deterministic.
        for sample in samples:
            if failure := self._check_sample(kernel, sample):
                sample, failure = self._shrink_failure(kernel, sample, failure)
                return _format_failure(kernel, sample.case, sample.spec, failure)
        if kernel.device is not CUDA:
            return self._check_blocks(kernel, samples) or self._check_races(kernel)
        # The other cases fit in one thread block, which hides grid errors and most races.
        large = self._create_sample(self._stress_spec)
        if large and (failure := self._check_sample(kernel, large, _GPU_STRESS_RUNS)):
            return _format_failure(kernel, large.case, large.spec, failure)
        return None

    def _check_blocks(self, kernel: Kernel, samples: list[_Sample]) -> str | None:
        """Check each candidate tile on sizes that span several blocks, and on the given inputs."""
        for tile in get_tile_candidates(kernel):
            if not (block_sizes := list_block_sizes(kernel, tile)):
                continue
            variant = TileVariant(kernel, tile)
            block_samples = [sample for sample in samples if sample.spec is None]
            block_samples[:0] = filter(None, map(self._create_resized_sample, block_sizes))
            for sample in block_samples:
                if failure := self._check_sample(variant, sample):
                    sample, failure = self._shrink_failure(variant, sample, failure)
                    cause = f"with blocks of {format_tile(tile)}, {failure}" if tile else failure
                    return _format_failure(kernel, sample.case, sample.spec, cause)
            specs = [sample.spec or self._generator.get_example_spec() for sample in block_samples]
            sizes = list(map(self._generator.get_sizes, specs))
            self._unsplit_names |= {n for n, size in tile if all(s[n] <= size for s in sizes)}
        return None

    def _create_resized_sample(self, sizes: Mapping[str, int]) -> _Sample | None:
        """Return the first valid case with `sizes`: a generated one, or else the base case."""
        bases = [self._generator.list_specs()[0]]
        if self._base_generator.example:
            bases.append(self._base_generator.get_example_spec())
        specs = (replace(base, loop=loop) for base in bases for loop in ((2,), ()))
        samples = (self._create_sample(self._generator.resize_spec(spec, sizes)) for spec in specs)
        return next(filter(None, samples), None)

    def _check_sample(self, kernel: Kernel, sample: _Sample, run_count: int = 2) -> str | None:
        case, spec, expected = sample
        if not _supports_case(kernel, case):
            return None
        loose_nan = spec is not None and spec.values == "infinities"
        try:
            first, second = (self._run_kernel(kernel, case, side) for side in ("end", "start"))
            if _compare_outputs(case, first, second):
                return self._diagnose_nondeterminism(kernel, case, first, second)
            source = self._reference.name
            failure = _compare_outputs(case, expected or first, first, source, loose_nan)
            return failure or self._check_parallel_runs(kernel, case, first, run_count)
        except OrtlabError as error:
            return str(error)

    def _diagnose_nondeterminism(
        self, kernel: Kernel, case: OpInvocation, first: Outputs, second: Outputs
    ) -> str:
        repeated = self._run_kernel(kernel, case, "end")
        if failure := _compare_outputs(case, first, repeated, "the previous run"):
            return f"repeated runs differ: {failure}"
        for name, expected, actual in _zip_outputs(case, first, second):
            if expected.shape != actual.shape:
                return f"the shape of `{name}` depends on uninitialized memory"
            if mismatch := find_mismatch(expected, actual, case.inputs):
                element = _format_subscript(name, mismatch.worst)
                count = f"{mismatch.element_count} of its {expected.size} elements"
                if actual[mismatch.worst] == _decode_fill(actual, _FILL_BYTES["start"]):
                    return f"it left {element} unwritten ({count})"
                alternative = ", or on a read out of bounds" * (kernel.device is CUDA)
                return f"{element} depends on uninitialized output memory{alternative} ({count})"
        raise AssertionError("`first` and `second` must differ")

    def _check_parallel_runs(
        self, kernel: Kernel, case: OpInvocation, expected: Outputs, run_count: int
    ) -> str | None:
        source = "one thread"
        cause = f"a race, or state kept between slices: on {_THREAD_COUNT} threads"
        if kernel.device is CUDA:
            source, cause = "an earlier run", "a race, or a read of uninitialized memory:"
        for _ in range(run_count):
            actual = self._run_kernel(kernel, case, "parallel")
            if failure := _compare_outputs(case, expected, actual, source):
                return f"{cause} {failure}"
        return None

    def _check_races(self, kernel: Kernel) -> str | None:
        case = self._generate_case(self._stress_spec)
        if case is None or not _supports_case(kernel, case):
            return None
        failure, overlap_count = None, 0
        try:
            expected = self._run_kernel(kernel, case, "end")
            self._recorder.drain_records()
            for _ in range(_MAX_STRESS_RUNS):  # Under load, one thread may execute every batch.
                failure = self._check_parallel_runs(kernel, case, expected, 1)
                batches = np.sort(self._recorder.drain_records(), order="start_ns")
                # A preempted batch spans many others, but is only one chance to see a race.
                overlap_count += int((batches["start_ns"][1:] < batches["stop_ns"][:-1]).sum())
                if failure or overlap_count >= _MIN_OVERLAPS or len(batches) < 2:
                    break
        except OrtlabError as error:
            failure = str(error) if self._create_sample(self._stress_spec) else None
        return failure and _format_failure(kernel, case, self._stress_spec, failure)

    def _shrink_failure(self, kernel: Kernel, sample: _Sample, failure: str) -> tuple[_Sample, str]:
        candidates = sample.spec.iterate_shrinks() if sample.spec else iter(())
        for _ in range(_MAX_SHRINK_STEPS):
            if (spec := next(candidates, None)) is None:
                break
            with contextlib.suppress(CheckError):
                smaller = self._create_sample(spec)
                if smaller and (message := self._check_sample(kernel, smaller)):
                    sample, failure, candidates = smaller, message, spec.iterate_shrinks()
        return sample, failure


def _zip_outputs(case: OpInvocation, a: Outputs, b: Outputs) -> Iterator[tuple[str, Array, Array]]:
    declared = case.definition.signature.outputs
    names = [
        f"{output.name}[{index - len(declared) + 1}]" if output.variadic else output.name
        for index, output in enumerate(expand_variadic(declared, len(b)))
    ]
    return zip(names, a, b, strict=True)


def _compare_outputs(
    case: OpInvocation, first: Outputs, second: Outputs, source: str = "", loose_nan: bool = False
) -> str | None:
    """Describe the first mismatch. `source` names the producer of `first`, which is expected."""
    for name, expected, actual in _zip_outputs(case, first, second):
        if actual.shape != expected.shape:
            return f"`{name}` has shape {actual.shape}, but {source} gives {expected.shape}"
        if mismatch := find_mismatch(expected, actual, case.inputs, loose_nan=loose_nan):
            index, count = mismatch
            values = f"is {actual[index]!s}, but {source} gives {expected[index]!s}"
            extent = f"{count} of {actual.size} elements differ; this is the worst"
            return f"{_format_subscript(name, index)} {values} ({extent})"
    return None


def _format_failure(kernel: Kernel, case: OpInvocation, spec: CaseSpec | None, cause: str) -> str:
    lines = [
        f"{case.definition.name}: kernel `{kernel.name}` fails the check: {cause}",
        "The smallest failing case:" if spec else "The inputs given:",
    ]
    parameters = expand_variadic(case.definition.signature.inputs, len(case.inputs))
    for parameter, array in zip(parameters, case.inputs, strict=False):
        lines.append(f"  {parameter.name} = {'None' if array is None else _format_array(array)}")
    lines += [f"  {name} = {value!r:.80}" for name, value in case.attributes.items()]
    return "\n".join(lines)


def _supports_case(kernel: Kernel, case: OpInvocation) -> bool:
    has_strings = any(array.dtype == object for array in case.feeds.values())
    return case.is_supported_on_cuda if kernel.device is CUDA else not has_strings


def _decode_fill(output: Array, fill: int) -> Any:
    """Return the value of an element of `output` whose bytes all equal `fill`."""
    element = get_element_type(output.dtype)
    assert element
    dtype = element.compute_type.dtype
    return np.full(dtype.itemsize, fill, np.uint8).view(dtype).astype(output.dtype)[0]


def _format_subscript(name: str, index: tuple[int, ...]) -> str:
    return f"{name}{list(index)}" if index else name


def _format_array(array: Array) -> str:
    heading = f"{get_type_name(array)}{list(array.shape)}"
    text = " ".join(np.array2string(array, separator=", ").split())
    return f"{heading} {text}" if 0 < array.size <= _MAX_PRINTED_ELEMENTS else heading
