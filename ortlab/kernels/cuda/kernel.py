"""A CUDA kernel, whose body either launches work on whole tensors or computes one element."""

import re
from dataclasses import replace
from typing import Any

from ortlab.binding import ExecutionPlan, KernelFault, Node, PendingCall, cuda
from ortlab.binding.devices import CUDA
from ortlab.compiler.specialization import CallSignature, Operand, Specialization
from ortlab.errors import CompileError, SignatureError
from ortlab.kernels.cuda.nvcc import Nvcc, find_nvcc
from ortlab.kernels.cuda.source import ElementwiseUnit, LaunchUnit
from ortlab.kernels.native import NativeKernel
from ortlab.schema.signature import Types

_LAUNCH_SYNTAX = re.compile(r"<<<|\b(stream|ctx|KERNEL_AS_STORED)\b")


class CudaKernel(NativeKernel):
    device = CUDA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        convention = self.convention
        self.is_per_element = not _LAUNCH_SYNTAX.search(self.code)
        if self.is_per_element and not convention.is_elementwise:
            raise CompileError(
                f"kernel `{self.name}` launches nothing. The op is not elementwise, so the body "
                "runs on the host, with device pointers: launch a __global__ function, as in "
                "rows<<<blocks, 256, 0, stream>>>(...)"
            )
        if convention.over and not self.is_per_element:
            raise SignatureError("a body that launches gets whole tensors, so it takes no `over=`")
        for port in convention.signature.inputs + convention.signature.outputs:
            if not any(element.is_supported_on_cuda for element in port.type.elements):
                raise SignatureError(f"`{port.name}` is {port.type.spelling}, which CUDA lacks")
            if port.variadic and port.type.host:
                raise SignatureError(
                    f"ONNX Runtime would keep only the first of `*{port.name}` on the host"
                )

    def get_compiler(self) -> Nvcc:
        return find_nvcc()

    def supports_types(self, call_signature: CallSignature) -> bool:
        elements = *call_signature.input_types, *call_signature.output_types
        return all(element.is_supported_on_cuda for element in elements if element)

    def _specialize(self, call_signature: CallSignature, state: Any) -> Specialization:
        """The operands keep their storage types, because the generated code converts them."""
        if not self.supports_types(call_signature):
            raise SignatureError("CUDA kernels take no strings, 4-bit types or 8-bit floats")
        specialization = super()._specialize(call_signature, state)
        inputs = _with_elements(specialization.inputs, call_signature.input_types)
        outputs = _with_elements(specialization.outputs, call_signature.output_types)
        return replace(specialization, inputs=inputs, outputs=outputs)

    def generate_unit(self, specialization: Specialization) -> str:
        unit_class = ElementwiseUnit if self.is_per_element else LaunchUnit
        convention = replace(self.convention, on_device=not self.is_per_element)
        unit = unit_class(self.source, convention, specialization, bool(self.setup))
        return unit.generate_source()

    def create_plan(self, node: Node, call: PendingCall) -> ExecutionPlan:
        plan = super().create_plan(node, call)
        if self.setup:
            plan.upload_state(records_too=self.is_per_element)
        explain = plan.explain_fault
        plan.explain_fault = lambda fault: explain(_add_hint(fault))
        return plan


def _with_elements(operands: tuple[Operand, ...], types: Types) -> tuple[Operand, ...]:
    return tuple(replace(x, element=element) for x, element in zip(operands, types, strict=False))


def _add_hint(fault: KernelFault) -> KernelFault:
    if context_loss := cuda.detect_context_loss():
        return replace(fault, text=f"{fault.text}. CPU kernels still work, but {context_loss}")
    hint = ". The body runs on the host, which cannot read or write a device pointer"
    return replace(fault, text=fault.text + hint) if "a bad pointer" in fault.text else fault
