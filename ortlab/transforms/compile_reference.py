"""`Op.compile`: generates a kernel from the NumPy reference, and compares the two."""

import warnings
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np

from ortlab.engine import SessionOverrides, single_op
from ortlab.errors import CompileError, KernelError, SignatureError
from ortlab.kernels.base import Kernel
from ortlab.kernels.generated import TracedKernel
from ortlab.registry import OpDefinition
from ortlab.schema.attributes import REQUIRED
from ortlab.verify.comparator import find_mismatch
from ortlab.verify.input_generator import CaseSpec, InputGenerator

_CHECKED_SHAPE_COUNT = 2
# (sizes, loop shape). The spare entries serve references that need even or equal sizes.
_CANDIDATE_SHAPES = (
    ((6, 4, 10), (2, 3)),
    ((40, 18, 12), (5,)),
    ((8,), (3,)),
    ((24,), (2, 1)),
    ((7, 3, 5), (4,)),
    ((1,), (2,)),
    ((3,), (7,)),
)
_SAMPLE_ATTRIBUTES = {"int": 2, "float": 0.75, "bool": True, "str": "", "bytes": b""}


def compile_reference(
    definition: OpDefinition, attributes: Mapping[str, Any] | None = None
) -> TracedKernel:
    """Return the kernel without installing it. `attributes` are used for the comparison."""
    reference = definition.reference
    if reference is None or not isinstance(reference.function, FunctionType):
        raise CompileError(f"{definition.name} has no NumPy body to compile")
    required = (spec for spec in definition.signature.attributes if spec.default is REQUIRED)
    values = {spec.name: _SAMPLE_ATTRIBUTES.get(spec.kind, []) for spec in required}
    values.update(attributes or {})
    try:
        kernel = TracedKernel(reference.function, definition.signature)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            _compare_with_reference(definition, reference, kernel, values)
    except CompileError as error:
        prefix = f"{definition.name}: "
        raise CompileError(prefix + str(error).removeprefix(prefix)) from None
    return kernel


def _compare_with_reference(
    definition: OpDefinition, reference: Kernel, kernel: Kernel, attributes: Mapping[str, Any]
) -> None:
    def run_kernel(selected: Kernel, case: single_op.OpInvocation) -> list[Any]:
        overrides = SessionOverrides({definition: selected})
        return case.load_session(overrides, intra_op_num_threads=1).run(None, case.feeds)

    generator, checked_count, first_error = InputGenerator(definition, None, attributes), 0, None
    signature = definition.signature
    count = len({*signature.symbols} - {attribute.name for attribute in signature.attributes})
    for sizes, loop in _CANDIDATE_SHAPES:
        case = generator.generate_case(CaseSpec(sizes=(sizes * count)[:count], loop=loop))
        if case is None:
            continue
        try:
            references = run_kernel(reference, case)
        except (KernelError, SignatureError) as error:
            first_error = first_error or error
            continue
        shapes = ", ".join(str(array.shape) for array in case.inputs if array is not None)
        try:
            results = run_kernel(kernel, case)
        except KernelError as error:
            raise CompileError(f"the compiled kernel fails on shapes {shapes}: {error}") from None
        for port, actual, expected in zip(signature.outputs, results, references, strict=True):
            if mismatch := find_mismatch(expected, actual, case.inputs, loose_nan=True):
                index = mismatch.worst
                raise CompileError(
                    f"the compiled kernel returns {actual[index]} and NumPy {expected[index]} for "
                    f"`{port.name}`{list(index)}, on shapes {shapes}. Does the reference draw "
                    "random numbers, keep state between calls, or magnify rounding errors?"
                )
        if (checked_count := checked_count + 1) == _CHECKED_SHAPE_COUNT:
            return
    raise CompileError(
        "cannot check the compiled kernel, since the NumPy reference fails on generated inputs. "
        f"If it needs certain attributes, pass them: .compile(name=value).\n{first_error or ''}"
    )
