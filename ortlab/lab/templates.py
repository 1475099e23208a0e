"""Cell templates for new kernels. Each compiles unmodified, and writes zeros."""

from collections.abc import Collection, Iterator
from itertools import count

from ortlab.compiler.calling_convention import CallingConvention
from ortlab.compiler.specialization import guess_call_signatures
from ortlab.kernels.native import NativeKernel
from ortlab.kernels.native.source import TranslationUnit
from ortlab.registry import OpDefinition
from ortlab.schema.signature import TensorParameter

_PLACEHOLDER = "Your code goes here."


def generate_python_cell(
    definition: OpDefinition, variable: str, reserved_names: Collection[str]
) -> str:
    convention, signature = _create_convention(definition), definition.signature
    returned = convention.returned_outputs
    in_place = [port for port in convention.written_outputs if port not in returned]
    parameters = [port.name for port in (*signature.inputs, *in_place)]
    parameters += ["*"] * bool(signature.attributes) + [a.name for a in signature.attributes]
    lines = [f"# {_PLACEHOLDER}"]
    for port in in_place:
        target = f"for each in {port.name}: each" if port.variadic else port.name
        lines += [f"if {port.name} is not None:"] * port.type.optional
        lines.append(f"{'    ' * port.type.optional}{target}.fill(0)")
    values = ", ".join(_generate_python_zeros(port, convention) for port in returned)
    lines += [f"return {values}"] if returned else ["pass"] * (not in_place)
    imports = ["import numpy as np\n\n"] * ("np." in values)
    name = _make_kernel_name("fast", {*definition.kernels, *reserved_names})
    header = f"def {name}({', '.join(parameters)}):"
    return "\n".join([*imports, f"@{variable}.kernel", header, *(f"    {line}" for line in lines)])


def _generate_python_zeros(port: TensorParameter, convention: CallingConvention) -> str:
    if convention.is_scalar(port):
        return "0"
    same_type = (p for p in convention.signature.inputs if p.type.variable == port.type.variable)
    sources = (p for p in same_type if port.type.variable and p.is_required and not p.variadic)
    dtype = f"np.{port.type.elements[0].compute_type.dtype.name}"
    if (dtype_source := next(sources, None)) and not convention.is_scalar(dtype_source):
        dtype = f"{dtype_source.name}.dtype"
    return f"np.zeros({tuple(dim.constant or 0 for dim in port.dims) or (0,)}, {dtype})"


def generate_c_cell(
    definition: OpDefinition, variable: str, reserved_names: Collection[str]
) -> str:
    convention = _create_convention(definition)
    stub_kernel = NativeKernel(
        "KERNEL {}", convention, name="c", language="c", flags=(), setup=None, first_line=1
    )
    call_signature = next(guess_call_signatures(convention.signature))
    specialization = stub_kernel.get_specialization(call_signature)
    unit = TranslationUnit(stub_kernel.source, convention, specialization, has_state=False)
    own_names = (name.removeprefix(f"{variable}.") for name in reserved_names)
    name = _make_kernel_name("c", {*definition.kernels, *own_names})
    lines = [f"%%kernel {variable} --name {name} --lang c"]
    lines.append("// In scope, with ctx:")
    for parameter in (*unit.varying, *unit.invariant):
        lines.append(f"//   {parameter.type} {parameter.name}".replace("* ", "*"))
    lines += ["KERNEL {", f"    // {_PLACEHOLDER}"]
    for port in convention.written_outputs:
        lines += [f"    {line}" for line in _generate_c_zeros(port, convention)]
    return "\n".join([*lines, "}"])


def _generate_c_zeros(port: TensorParameter, convention: CallingConvention) -> Iterator[str]:
    name, dims = port.name, convention.get_dims(port)
    if convention.is_kernel_allocated(port):
        index = convention.signature.outputs.index(port)
        shape = [dim.constant or 0 for dim in port.dims]
        sizes = ", ".join(map(str, shape or [0]))
        yield f"const int64_t {name}_shape[] = {{{sizes}}};"
        yield f"{name}_t *{name} = ortlab_output(ctx, {index}, {len(shape) or 1}, {name}_shape);"
    elif not port.variadic:
        guard = f"if ({name}) " * port.type.optional
        factors = [d.symbol or f"({d.text.replace('//', '/')})" for d in dims or ()]
        size = f"{name}_size" if dims is None else " * ".join(factors)
        loop = f"for (int64_t at = 0; at < {size}; at++) {name}[at] = 0;"
        yield guard + (loop if size else f"*{name} = 0;")


def _create_convention(definition: OpDefinition) -> CallingConvention:
    has_shape_function = definition.binding.descriptor.shape_function is not None
    return CallingConvention(definition.signature, (), has_shape_function)


def _make_kernel_name(stem: str, reserved_names: Collection[str]) -> str:
    names = (f"{stem}{number if number > 1 else ''}" for number in count(1))
    return next(name for name in names if name not in reserved_names)
