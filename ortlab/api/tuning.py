"""`Op.tune`: checks the kernels, and then times those that pass."""

from collections.abc import Mapping, Sequence
from typing import Any

from ortlab.binding.devices import CPU
from ortlab.engine.single_op import OpInvocation
from ortlab.errors import CheckError
from ortlab.profiling.input_scaling import Sizes, scale_inputs
from ortlab.profiling.tune import Tuning, tune_kernels
from ortlab.registry import OpDefinition
from ortlab.verify.check import check_kernels

_SIZE_DIVISORS = (4096, 256, 16)


def check_and_tune(
    definition: OpDefinition, inputs: Sequence[Any], keywords: Mapping[str, Any], sizes: Sizes
) -> Tuning:
    invocation = OpInvocation.from_arguments(definition, inputs, keywords)
    with definition.prefix_errors():
        invocations = scale_inputs(invocation, sizes)
        has_loops = any(port.type.loops for port in definition.signature.inputs)
        if sizes is None and invocation.element_count and has_loops:
            smaller = [max(1, invocation.element_count // divisor) for divisor in _SIZE_DIVISORS]
            invocations += scale_inputs(invocation, smaller)
    result = check_kernels(definition, inputs, keywords)
    if not (kernels := [kernel for kernel in result.passed if kernel.device is CPU]):
        message = f"{definition.name} has no kernel for the CPU to tune"
        raise CheckError("\n\n".join(result.failures.values()) or message)
    picks, tiles = tune_kernels(invocations, kernels)
    return Tuning(definition.name, picks, result.failures, tiles)
