"""Generating the C wrapper of a `KERNEL { ... }` body: its parameters, and the calling loop."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ortlab.compiler.calling_convention import CallingConvention
from ortlab.compiler.specialization import Operand, Specialization
from ortlab.errors import SignatureError
from ortlab.schema import attributes, element_types, signature

ENTRY_SYMBOL = "ortlab_entry"
USER_FILE = "ortlab-kernel"

_PRELUDE = Path(__file__).with_name("prelude.h")

_COMMENTS = re.compile(r"//.*|/\*[\s\S]*?\*/")
_KEYWORDS = re.compile(
    "auto|bool|case|char|const|default|do|double|enum|extern|float|goto|inline|int|long|register|"
    "restrict|short|signed|sizeof|static|struct|switch|typedef|union|unsigned|void|volatile"
)
_ATTRIBUTE_TYPES = {
    "int": "int64_t",
    "DType": "int64_t",
    "bool": "bool",
    "str": "char *const",
    "bytes": "uint8_t *const",
}


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    value: str  # In terms of `ctx`, `ortlab_i`, and the hoisted pointers and steps.
    length: str | None = None  # The item count, for a pointer into the call record.


CONTEXT_PARAMETER = Parameter("ortlab_context *", "ctx", "ctx")


def get_c_type(element: element_types.ElementType | None) -> str:
    if element is None:
        return "float"
    names = {"float32": "float", "float64": "double", "bool": "bool", "object": "char *const"}
    return names.get(element.compute_type.dtype.name, f"{element.compute_type.dtype.name}_t")


def strip_comments(source: str) -> str:
    return _COMMENTS.sub("", source)


def has_identifier(source: str, pattern: str) -> bool:
    """Whether an identifier outside the comments of `source` matches `pattern`."""
    return bool(re.search(rf"\b(?:{pattern})\b", strip_comments(source)))


def accesses_full_tensors(source: str) -> bool:
    """Whether the body can reach tensor data outside its slice, through `ctx`."""
    return bool(re.search(r"->\s*(in|out)puts\b|\bortlab_output\b", strip_comments(source)))


@dataclass(eq=False)
class TranslationUnit:
    """The source of one specialization of a C or C++ kernel."""

    source: str
    convention: CallingConvention
    specialization: Specialization
    has_state: bool
    qualifiers = "ORTLAB_INLINE"  # Of the function that contains the user's body.

    def __post_init__(self) -> None:
        convention, specialization = self.convention, self.specialization
        self.operands = specialization.inputs + specialization.outputs
        self.ports = [*convention.signature.inputs, *convention.written_outputs]
        self.varying: list[Parameter] = []  # Those that differ between slices.
        self.invariant: list[Parameter] = []
        for port in self.ports:
            self._add_tensor_parameters(port)
        for name, index in convention.size_indices.items():
            self.invariant.append(Parameter("int64_t", name, f"ctx->sizes[{index}]"))
        for name, index in convention.start_indices.items():
            self.invariant.append(Parameter("int64_t", name, f"ctx->tile_starts[{index}]"))
        for index, attribute in enumerate(convention.signature.attributes):
            self.invariant += _get_attribute_parameters(attribute, index, specialization)
        if self.has_state:
            self.invariant.append(Parameter("const ortlab_tensor *", "state", "ctx->state"))

    def generate_source(self) -> str:
        indices, invariant = range(len(self.operands)), dict(enumerate(self.invariant))
        arguments = [parameter.value for parameter in self.varying]
        arguments += [f"ortlab_{i}" for i in invariant]
        qualifier = "" if accesses_full_tensors(self.source) else "restrict"
        pointers = "".join(f", char *{qualifier} ortlab_data{i}" for i in indices)
        uses_scratch = "ortlab_scratch" in self.source
        lines = [
            *self._generate_declarations([*self.varying, *self.invariant, CONTEXT_PARAMETER]),
            f"static void ortlab_loop(ortlab_context *ctx{pointers}) {{",
            *(f"  int64_t ortlab_step{i} = ctx->steps[{i}];" for i in indices),
            *(f"  {invariant[i].type} ortlab_{i} = {invariant[i].value};" for i in invariant),
            "  int64_t ortlab_count = ctx->count;",
            "  for (int64_t ortlab_i = 0; ortlab_i < ortlab_count; ortlab_i++) {",
            *(f"    {line}" for line in self._generate_pointer_lists()),
            f"    ortlab_slice({', '.join([*arguments, 'ctx'])});",
            "    if (ctx->scratch) ortlab_free_scratch(ctx);" if uses_scratch else "",
            "  }",
            "}",
            f"ORTLAB_ENTRY void {ENTRY_SYMBOL}(ortlab_context *ctx) {{",
            f"  ORTLAB_RUN(ortlab_loop(ctx{''.join(f', ctx->data[{i}]' for i in indices)}));",
            "}\n",
        ]
        return "\n".join(lines)

    def _get_visible_type(self, element: element_types.ElementType | None) -> str:
        """The C type in which the body receives elements."""
        return get_c_type(element)

    def _generate_declarations(
        self, parameters: Sequence[Parameter], prelude: Sequence[str] = ()
    ) -> Iterator[str]:
        """Yield the prelude, typedefs and user source, whose body is `ortlab_slice`."""
        names = [parameter.name for parameter in parameters]
        for name in names:
            if _KEYWORDS.fullmatch(name) or names.count(name) > 1:
                reason = f"`{name}` cannot be a name in a C kernel"
                raise SignatureError(f"{reason}; rename it in the op")
        yield from (_PRELUDE.read_text(), *prelude)
        for port in self.ports:
            if len({operand.element for _, operand in self.specialization.get_operands(port)}) > 1:
                raise SignatureError(f"in C, the tensors of `{port.name}` must have one type")
            element = self.specialization.get_element_type(port)
            # The runtime always converts host tensors to their compute type.
            type_name = get_c_type(element) if port.type.host else self._get_visible_type(element)
            yield f"typedef {type_name} {port.name}_t;"
        if "T" not in names:
            generic = (port for port in self.ports if len(port.type.elements) > 1)
            yield f"typedef {next(generic, self.ports[0]).name}_t T;"
        declaration = ", ".join(f"{parameter.type} {parameter.name}" for parameter in parameters)
        yield f"#define KERNEL {self.qualifiers} void ortlab_slice({declaration})"
        yield from (f'#line 1 "{USER_FILE}"', self.source, '#line 1 "ortlab-loop"')

    def _generate_pointer_lists(self) -> Iterator[str]:
        """Yield a statement that declares the array of each variadic parameter."""
        for port in self.ports:
            if port.variadic and self._is_passed(port):
                operands = self.specialization.get_operands(port)
                items = ", ".join(self._format_item(*operand) for operand in operands) or "0"
                yield f"{self._get_item_type(port)} const ortlab_{port.name}_list[] = {{{items}}};"

    def _add_tensor_parameters(self, port: signature.TensorParameter) -> None:
        mutated_inputs = {output: name for name, output in self.convention.blocks.mutates.items()}
        if port.name in mutated_inputs.values():  # Its output has its name.
            return
        name, item_type = mutated_inputs.get(port.name, port.name), self._get_item_type(port)
        operands = self.specialization.get_operands(port)
        if self.convention.is_tiled(port):
            self.invariant += _get_block_parameters(name, operands, is_variadic=port.variadic)
        if port.variadic:
            self.invariant.append(Parameter("int64_t", f"{name}_count", str(len(operands))))
            if self._is_passed(port):
                self.varying.append(Parameter(f"{item_type} const *", name, f"ortlab_{name}_list"))
        elif self._is_passed(port):
            index, operand = operands[0]
            self.varying.append(Parameter(item_type, name, self._format_item(index, operand)))
            if self.convention.get_dims(port) is None:
                self.invariant += _get_shape_parameters(name, f"ctx->inputs[{index}]")

    def _is_input(self, port: signature.TensorParameter) -> bool:
        return port in self.convention.signature.inputs

    def _is_passed(self, port: signature.TensorParameter) -> bool:
        return self._is_input(port) or not self.convention.is_kernel_allocated(port)

    def _is_passed_by_value(self, port: signature.TensorParameter) -> bool:
        is_readable = self._is_input(port) and (port.type.host or not self.convention.on_device)
        return is_readable and self.convention.is_scalar(port) and not port.type.optional

    def _get_item_type(self, port: signature.TensorParameter) -> str:
        if self._is_passed_by_value(port):
            return f"{port.name}_t"
        return f"{'const ' * self._is_input(port)}{port.name}_t *"

    def _format_item(self, index: int, operand: Operand) -> str:
        port = operand.port
        if operand.element is None:
            return "NULL"
        pointer = f"({port.name}_t *)ortlab_data{index}"
        if self.convention.is_sliced(port) and self.convention.is_elementwise:
            pointer = f"({pointer} + ortlab_i)"
        elif self.convention.is_sliced(port):
            pointer = f"({port.name}_t *)(ortlab_data{index} + ortlab_i * ortlab_step{index})"
        return f"*{pointer}" if self._is_passed_by_value(port) else pointer


def _get_block_parameters(
    name: str, operands: Sequence[tuple[int, Operand]], *, is_variadic: bool
) -> Iterator[Parameter]:
    index = operands[0][0] if operands else 0
    for suffix, field in (("shape", "block_shapes"), ("strides", "block_strides")):
        if is_variadic:
            yield Parameter("const int64_t *const *", f"{name}_{suffix}", f"ctx->{field} + {index}")
        else:
            yield Parameter("const int64_t *", f"{name}_{suffix}", f"ctx->{field}[{index}]")


def _get_shape_parameters(name: str, record: str) -> Iterator[Parameter]:
    yield Parameter("const int64_t *", f"{name}_shape", f"{record}.shape", f"{record}.rank")
    yield Parameter("int64_t", f"{name}_rank", f"{record}.rank")
    yield Parameter("int64_t", f"{name}_size", f"{record}.size")


def _get_attribute_parameters(
    attribute: attributes.Attribute, index: int, specialization: Specialization
) -> Iterator[Parameter]:
    name, kind, record = attribute.name, attribute.kind, f"ctx->attributes[{index}]"
    data, size = f"{record}.data", f"{record}.size"
    item_types = {**_ATTRIBUTE_TYPES, "float": get_c_type(specialization.float_type)}
    if kind == "bytes":
        yield Parameter("const uint8_t *", name, f"(const uint8_t *){data}", size)
        yield Parameter("int64_t", f"{name}_size", size)
        if attribute.default is None:
            yield Parameter("bool", f"has_{name}", f"{record}.type != 0")
    elif kind == "np.ndarray":
        pointer_type = f"const {get_c_type(specialization.attributes[index].element)} *"
        yield Parameter(pointer_type, name, f"({pointer_type}){data}", size)
        yield from _get_shape_parameters(name, record)
    elif kind.startswith("list"):
        pointer_type = f"const {item_types[kind[5:-1]]} *"
        yield Parameter(pointer_type, name, f"({pointer_type}){data}", size)
        yield Parameter("int64_t", f"{name}_count", size)
        if kind == "list[bytes]":
            sizes = f"(const int64_t *){data} + {size}"
            yield Parameter("const int64_t *", f"{name}_sizes", sizes, size)
    else:
        storage_type = "double" if kind == "float" else item_types[kind]
        value = f"{data} ? *({storage_type} *){data} : 0"
        length = f"{data} ? strlen({value}) + 1 : 0" if kind == "str" else None
        yield Parameter("const char *" if kind == "str" else item_types[kind], name, value, length)
        if attribute.default is None:
            yield Parameter("bool", f"has_{name}", f"{data} != NULL")
