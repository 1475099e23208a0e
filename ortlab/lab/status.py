"""The JSON description of an op for the Ops panel."""

from typing import Any

from ortlab.binding.devices import CPU
from ortlab.kernels.base import Kernel
from ortlab.kernels.compiled import CompiledKernel
from ortlab.profiling.timing import format_duration
from ortlab.registry import OpDefinition
from ortlab.registry.kernel_status import get_kernel_versions


def describe_op(definition: OpDefinition, cells: dict[int, str | None]) -> dict[str, Any]:
    """`cells` has the cell that defined each signature and kernel, keyed by the object's `id`."""
    errors, active = definition.status.compile_errors, definition.binding.get_active_kernels()
    return {
        "key": get_op_key(definition),
        "name": definition.name,
        "domain": definition.domain,
        "version": definition.version,
        "signature": str(definition.signature),
        "cell": cells.get(id(definition.signature)),
        "isTuned": bool(definition.binding.tuning),
        "unavailableReason": definition.get_runnable_kernels()[1],
        "kernels": [
            {
                "name": name,
                "language": kernel.language,
                "cell": cells.get(id(kernel)),
                "isOnGpu": kernel.device is not CPU,
                "isCurrent": kernel in active,
                **_describe_build(kernel),
                "check": _describe_check(definition, kernel),
                "timing": _describe_timing(definition, kernel),
            }
            for name, kernel in definition.kernels.items()
        ],
        "compileErrors": [{"name": name, "error": text} for name, text in errors.items()],
    }


def get_op_key(definition: OpDefinition) -> str:
    return repr((definition.domain, definition.name, definition.version))


def _describe_build(kernel: Kernel) -> dict[str, Any]:
    if not isinstance(kernel, CompiledKernel):
        return {"build": "interpreted", "specializations": []}
    state = "built" if kernel.specializations else "stale" if kernel.has_built else "unbuilt"
    return {"build": state, "specializations": list(map(str, kernel.specializations))}


def _describe_check(definition: OpDefinition, kernel: Kernel) -> dict[str, Any] | None:
    if (check := definition.status.checks.get(kernel.name)) is None:
        return None
    is_stale = check.kernel_versions != get_kernel_versions(kernel, definition.reference)
    heading = f"{definition.name}: kernel `{kernel.name}` fails the check: "  # The row has it.
    return {"failure": check.fault and check.fault.removeprefix(heading), "isStale": is_stale}


def _describe_timing(definition: OpDefinition, kernel: Kernel) -> dict[str, Any] | None:
    if (timing := definition.status.timings.get(kernel.name)) is None:
        return None
    case = f"{list(timing.shape)}, {timing.threads} thread{'s' * (timing.threads > 1)}"
    is_stale = timing.kernel_versions != get_kernel_versions(kernel)
    return {"text": format_duration(timing.seconds), "case": case, "isStale": is_stale}
