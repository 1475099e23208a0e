"""Generating the CUDA wrapper of a `KERNEL { ... }` body: parameters, staging and launch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ortlab.compiler.specialization import Operand
from ortlab.errors import SignatureError
from ortlab.kernels.native import source as native
from ortlab.kernels.native.source import Parameter, get_c_type, has_identifier
from ortlab.schema.element_types import ElementType

_HEADERS = ("stream.cuh", "elements.cuh", "staging.cuh")
_HALF_TYPES = {"Float16": "__half", "BFloat16": "__nv_bfloat16"}
_HALF_HEADERS = {"Float16": "cuda_fp16.h", "BFloat16": "cuda_bf16.h"}


def _get_storage_type(element: ElementType | None) -> str:
    return _HALF_TYPES.get(element.name if element else "") or get_c_type(element)


class _CudaUnit(native.TranslationUnit):
    is_per_element: bool

    def _is_visible(self, operand: Operand) -> bool:
        return bool(operand.element) and operand.port in self.ports

    def _generate_prelude(self) -> list[str]:
        elements = {operand.element.name for operand in self.operands if operand.element}
        half_headers = [header for name, header in _HALF_HEADERS.items() if name in elements]
        initializers, count = map(self._format_operand, self.operands), len(self.operands)
        return [
            *(f"#include <{header}>" for header in ("stdio.h", "vector", *half_headers)),
            *(Path(__file__).with_name(filename).read_text() for filename in _HEADERS),
            f"static const ortlab_cuda::operand ortlab_operands[] = {{{', '.join(initializers)}}};",
            f"#define ORTLAB_CALL(ctx) (ortlab_cuda::call{{ctx, ortlab_operands, {count}}})",
            "#define ortlab_output(ctx, ...) ORTLAB_CALL(ctx).output(__VA_ARGS__)",
            "#define KERNEL_AS_STORED KERNEL",
        ]

    def _format_operand(self, operand: Operand) -> str:
        """Return an `ortlab_cuda::operand` initializer."""
        signature, port, name = self.convention.signature, operand.port, operand.port.name
        aliases = {signature.outputs[output]: source for source, output in signature.alias}
        storage_type = _get_storage_type(operand.element)
        visible_type = storage_type if port in aliases else self._get_visible_type(operand.element)
        is_staged = self._is_visible(operand) and port not in aliases and not port.type.host
        is_staged &= not (self.is_per_element and self.convention.is_scalar(port))
        is_input, convert = self._is_input(port), "NULL"
        if is_staged and visible_type != storage_type:
            types = (visible_type, storage_type) if is_input else (storage_type, visible_type)
            convert = f"ortlab_cuda::convert<{', '.join(types)}>"
        pattern = rf"{name}_(shape|rank|size)|ortlab_broadcast\s*\(\s*ctx\s*,\s*{name}|inputs"
        is_linear = is_input and not (self.is_per_element or has_identifier(self.source, pattern))
        width, alias = f"sizeof({visible_type})", aliases.get(port, -1)
        return f'{{"{name}", {is_staged:d}, {width}, {convert}, {is_linear:d}, {alias}}}'


class LaunchUnit(_CudaUnit):
    """The body runs on the host, and launches work on whole tensors."""

    is_per_element = False

    def _get_visible_type(self, element: ElementType | None) -> str:
        is_as_stored = has_identifier(self.source, "KERNEL_AS_STORED")
        return _get_storage_type(element) if is_as_stored else get_c_type(element)

    def generate_source(self) -> str:
        parameters = [*self.varying, *self.invariant, native.CONTEXT_PARAMETER]
        if all(parameter.name != "stream" for parameter in parameters):
            parameters.append(Parameter("cudaStream_t", "stream", "ctx->stream"))
        indices = range(len(self.operands))
        body = [
            *(f"char *ortlab_data{i} = (char *)ctx->inputs[{i}].data;" for i in indices),
            *self._generate_pointer_lists(),
            f"ortlab_slice({', '.join(parameter.value for parameter in parameters)});",
        ]
        declarations = self._generate_declarations(parameters, self._generate_prelude())
        return "\n".join([*declarations, *_generate_entry_point(body)])


class ElementwiseUnit(_CudaUnit):
    """The body runs on the device, once per element."""

    is_per_element = True
    qualifiers = "static __device__ __forceinline__"

    def generate_source(self) -> str:
        invariant = list(map(self._copy_to_device, self.invariant))
        members = [replace(parameter, name=f"ortlab_{i}") for i, parameter in enumerate(invariant)]
        arguments = [parameter.value for parameter in self.varying]
        arguments += [member.name for member in members]
        items, loads, pointers, stores = [], [], [], []
        for index, operand in enumerate(self.operands):
            if not self._is_visible(operand):
                continue
            visible_type, tensor = f"{operand.port.name}_t", f"ortlab_tensor{index}"
            members.append(self._get_struct_member(operand, index))
            if not self.convention.is_scalar(operand.port):
                pointers.append(f"char *ortlab_data{index} = (char *){tensor};")
                continue
            items.append(f"{visible_type} item{index};")
            pointers.append(f"char *ortlab_data{index} = (char *)&ortlab_values.item{index};")
            if index >= len(self.specialization.inputs):
                loads.append(f"ortlab_cuda::make_filled<{visible_type}>(ortlab_fill)")
                stores.append(f"{tensor}[ortlab_at[{index}]] = ortlab_values.item{index};")
            else:
                is_pointer = members[-1].type.endswith("*")
                loads.append(f"({visible_type}){tensor}{f'[ortlab_at[{index}]]' * is_pointer}")
        members.append(Parameter("int", "ortlab_fill", "ctx->launch->fill"))
        values = ", ".join(f"({member.type})({member.value})" for member in members)
        launch = f"ortlab_cuda::launch(ctx->stream, ortlab_body{{{values}}}, *ctx->launch);"
        lines = [
            *self._generate_declarations([*self.varying, *invariant], self._generate_prelude()),
            "struct ortlab_body {",
            f"  enum {{ OPERANDS = {len(self.operands)}, ortlab_i = 0 }};",
            *(f"  {member.type} {member.name};" for member in members),
            f"  struct values {{ {' '.join(items)} }};",
            "  template <class Index> __device__ values load(const Index *ortlab_at) const {",
            f"    return {{{', '.join(loads)}}};",
            "  }",
            "  template <class Index>",
            "  __device__ void finish(const Index *ortlab_at, values ortlab_values) const {",
            *(f"    {line}" for line in (*pointers, *self._generate_pointer_lists())),
            f"    ortlab_slice({', '.join(arguments)});",
            *(f"    {line}" for line in stores),
            "  }",
            "};",
        ]
        return "\n".join([*lines, *_generate_entry_point([launch])])

    def _get_struct_member(self, operand: Operand, index: int) -> Parameter:
        """The field through which device code reads a tensor. Host tensors are already widened."""
        port, name, record = operand.port, f"ortlab_tensor{index}", f"ctx->inputs[{index}]"
        visible_type, is_scalar = f"{port.name}_t", self.convention.is_scalar(port)
        if not port.type.host:
            item_type = _get_storage_type(operand.element) if is_scalar else visible_type
            return Parameter(f"{item_type} *", name, f"{record}.data")
        host = f"({visible_type} *){record}.data"
        if is_scalar and not self.convention.is_sliced(port):
            return Parameter(visible_type, name, f"*{host}")
        return Parameter(f"{visible_type} *", name, f"ortlab_to_gpu(ctx, {host}, {record}.size)")

    def _copy_to_device(self, parameter: Parameter) -> Parameter:
        """Lists are in host memory, so those that the body references are copied for each call."""
        if parameter.length is None:
            return parameter
        if not has_identifier(self.source, parameter.name):
            return replace(parameter, value="NULL")
        if "char *const" in parameter.type:
            raise SignatureError(f"device code cannot read `{parameter.name}`, a list of strings")
        value = f"ortlab_to_gpu(ctx, {parameter.value}, {parameter.length})"
        return replace(parameter, value=value)


def _generate_entry_point(body: Sequence[str]) -> list[str]:
    return [
        "static void ortlab_run(ortlab_context *ctx) {",
        "  if (!ORTLAB_CALL(ctx).begin()) return;",
        *(f"  {line}" for line in body),
        "  ORTLAB_CALL(ctx).end();",
        "}",
        f"ORTLAB_ENTRY void {native.ENTRY_SYMBOL}(ortlab_context *ctx) "
        "{ ORTLAB_RUN(ortlab_run(ctx)); }\n",
    ]
