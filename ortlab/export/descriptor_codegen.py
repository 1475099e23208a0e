"""Generates an exported library's descriptors as C, and the object files that they reference."""

from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np
from onnx import AttributeProto

from ortlab.binding import ExecutionPlan, c_initializers
from ortlab.binding.arrays import Array
from ortlab.binding.c_initializers import format_array, format_string, format_struct
from ortlab.binding.devices import CPU, CUDA, DEVICES
from ortlab.compiler.frontend.python.linkage import CAPTURED_ARRAY_PREFIX, ENTRY_SYMBOL
from ortlab.compiler.specialization import to_attribute_array
from ortlab.compiler.targets.base import ROUTINE_PREFIX
from ortlab.compiler.targets.cpu import CpuLevel
from ortlab.compiler.targets.object_formats import read_object_file
from ortlab.export import platform_codegen
from ortlab.export.builds import ExportedKernel, ExportedOp
from ortlab.export.export_target import ExportTarget
from ortlab.export.objects import CodeBuilder
from ortlab.export.routines import VECTOR_FUNCTION_PREFIX, compile_routine, compile_vector_function
from ortlab.export.variants import Build
from ortlab.kernels.native.compiler import WRAPPED_SYMBOLS
from ortlab.schema.attributes import REQUIRED, Attribute
from ortlab.schema.element_types import BY_NAME
from ortlab.schema.signature import TensorParameter


class DescriptorWriter:
    """Writes into `directory`. The library is `inputs` linked with the runtime."""

    def __init__(self, ops: Sequence[ExportedOp], target: ExportTarget, directory: Path) -> None:
        self._target, self._directory = target, directory
        self._declarations = platform_codegen.format_includes(target)
        self._entries: dict[Hashable, str] = {}
        self._builders: list[CodeBuilder] = []
        self._imports: set[str] = set()
        self.inputs = [directory / "descriptors.c"]
        op_items = ", ".join(self._format_op(index, op) for index, op in enumerate(ops))
        for section in dict.fromkeys(level.constructor_section for level in target.levels):
            self._declarations += platform_codegen.format_constructor_bounds(target, section)
        levels = [self._format_level(index, level) for index, level in enumerate(target.levels)]
        routines: dict[str, str] = {}  # A subroutine imports other routines.
        while pending := {x for x in self._imports if x.startswith(ROUTINE_PREFIX)} - {*routines}:
            routines |= {symbol: self._format_routine(symbol) for symbol in sorted(pending)}
        for symbol in sorted(self._imports):
            if symbol.startswith(VECTOR_FUNCTION_PREFIX):
                self._add_vector_function(symbol)
        routine_array = format_array("const ortlab_routine", [*routines.values()])
        lines = [
            *self._declarations,
            f"const ortlab_exported_op ortlab_ops[] = {{{op_items}}};",
            f"const ortlab_cpu_level ortlab_levels[] = {{{', '.join(levels)}}};",
            f"const ortlab_routine *const ortlab_routines = {routine_array};",
            f"const int64_t ortlab_op_count = {len(ops)}, ortlab_level_count = {len(levels)};",
            f"const int64_t ortlab_routine_count = {len(routines)};\n",
        ]
        self.inputs[0].write_text("\n".join(lines))

    def _format_level(self, index: int, level: CpuLevel) -> str:
        name, condition = f"has_level_{index}", " && ".join(level.conditions) or "true"
        self._declarations.append(f"static bool {name}(void) {{ return {condition}; }}")
        return format_struct(
            name=format_string(level.name),
            is_supported=name,
            constructors=f"__start_{level.constructor_section}",
            constructors_end=f"__stop_{level.constructor_section}",
        )

    def _format_routine(self, symbol: str) -> str:
        """Add the code of `symbol` for each level, and the stub that kernels call."""
        codes, variable = compile_routine(symbol, self._target), f"{symbol}_selected"
        names = {code: f"{symbol}_{self._write_object(code)}" for code in dict.fromkeys(codes)}
        self._declarations += [
            *(f"void {name}(void);" for name in names.values()),
            f"void (*{variable})(void);",
            platform_codegen.format_jump_stub(self._target, symbol, variable),
        ]
        entries = ", ".join(names[code] for code in codes)
        return format_struct(selected_code=f"&{variable}", code=f"{{{entries}}}")

    def _add_vector_function(self, symbol: str) -> None:
        if code := compile_vector_function(symbol, self._target):
            self.inputs.append(self._directory / f"{symbol}.o")
            self.inputs[-1].write_bytes(code)

    def _format_op(self, index: int, op: ExportedOp) -> str:
        descriptor, signature = op.definition.binding.descriptor, op.definition.signature
        devices = DEVICES if op.kernels[CUDA] else [CPU]
        overloads = c_initializers.format_overloads(descriptor, f"&ortlab_ops[{index}].op", devices)
        ports = signature.inputs + signature.outputs
        constraints = [_format_constraint(port, ports) for port in ports]
        cpu_kernels, gpu_kernels = (map(self._format_kernel, op.kernels[d]) for d in (CPU, CUDA))
        return format_struct(
            op=c_initializers.format_op(descriptor),
            domain=format_string(op.definition.domain),
            type_constraints=format_array("const ortlab_type_constraint", constraints),
            **_format_counted("attribute", map(_format_attribute, signature.attributes)),
            **_format_counted("kernel", cpu_kernels, struct="exported_kernel"),
            gpu_kernel=format_array("const ortlab_exported_kernel", gpu_kernels),
            overload_count=len(overloads),
            overloads=format_array("ortlab_overload", overloads),
            has_host_functions=any(
                k.builders.host_builders for d in DEVICES for k in op.kernels[d]
            ),
        )

    def _format_kernel(self, kernel: ExportedKernel) -> str:
        builder, builders = kernel.builder, kernel.builders
        dependences = map(builders.get_dependence, builder.signature.attributes)
        constants = [f"ORTLAB_{dependence.upper()}" for dependence in dependences]
        setup = builders.setup_builder
        setup_inputs = map(setup.reads_input, builder.signature.inputs) if setup else ()
        return format_struct(
            name=format_string(builder.kernel.name),
            dependences=format_array("const ortlab_dependence", constants),
            **_format_counted("build", (self._format_build(kernel, b) for b in kernel.builds)),
            **_format_diagnostics(builder),
            setup=_format_host_function(setup),
            shape_function=_format_host_function(builders.shape_builder),
            setup_inputs=format_array("const bool", setup_inputs),
        )

    def _format_build(self, exported: ExportedKernel, build: Build) -> str:
        kernel, specialization = exported.builder.kernel, build.variant.kernel
        convention, builders = kernel.convention, exported.builders
        slicing = convention.get_loop_mode(accesses_full_tensors=kernel.accesses_full_tensors)
        ranks = build.variant.input_ranks
        keeps_heap = any(code.keeps_heap for code in build.code)
        plan = ExecutionPlan(kernel.name, 0, slicing=slicing, ranks=ranks, keeps_heap=keeps_heap)
        plan.restrict_inputs(exported.element_counts, 0)
        plan.set_tile_sizes(exported.tile)
        all_levels = self._target.levels
        levels: Sequence[CpuLevel | None] = [None] if kernel.device is CUDA else all_levels
        entries = self._add_objects([c.object_code for c in build.code], exported.builder, levels)
        fields = {"code": f"{{{', '.join(entries * (len(all_levels) // len(levels)))}}}"}
        if build.setup and builders.setup_builder:
            entries = self._add_objects(build.setup.object_codes, builders.setup_builder, levels)
            fields["setup_code"] = f"{{{', '.join(entries)}}}"
        if build.shape_function and builders.shape_builder:
            codes, builder = build.shape_function.object_codes, builders.shape_builder
            (fields["shape_code"],) = self._add_objects(codes, builder, [None])
            output_ranks = (-1 if o.rank is None else o.rank for o in specialization.outputs)
            fields["output_ranks"] = format_array("const int64_t", output_ranks)
        return format_struct(
            key=format_string(build.key),
            has_float32_lists=specialization.float_type is BY_NAME["Float32"],
            plan=c_initializers.format_plan(plan, len(specialization.inputs)),
            **fields,
        )

    def _add_objects(
        self, codes: list[bytes], builder: CodeBuilder, levels: Sequence[CpuLevel | None]
    ) -> list[str]:
        """Add each level's object code, unless an earlier build has it. Returns their entries."""
        return [self._add_object(x, builder, level) for x, level in zip(codes, levels, strict=True)]

    def _add_object(self, code: bytes, builder: CodeBuilder, level: CpuLevel | None) -> str:
        section = level.constructor_section if level else ""
        if (key := (code, builder, section)) not in self._entries:
            object_index = self._write_object(code, self._embed_arrays(builder), section)
            self._entries[key] = f"{ENTRY_SYMBOL}_{object_index}"
            self._declarations.append(f"void {self._entries[key]}(ortlab_context *);")
        return self._entries[key]

    def _write_object(
        self, code: bytes, kernel_index: int = 0, constructor_section: str = ""
    ) -> int:
        """Write an object file, and return the unique suffix that its definitions now have."""
        object_index = len(self.inputs)

        def rename_undefined(name: str) -> str:
            if name.startswith(CAPTURED_ARRAY_PREFIX):
                return f"{name}_{kernel_index}"
            if self._target.is_windows:
                return _wrap_windows_symbol(name)
            return name.removeprefix("__real_")

        file = read_object_file(code)
        self._imports.update(file.undefined_symbols)
        file.rename_symbols(lambda name: f"{name}_{object_index}", rename_undefined)
        if constructor_section:
            file.defer_constructors(constructor_section)
        self.inputs.append(self._directory / f"{object_index}.o")
        self.inputs[-1].write_bytes(bytes(file))
        return object_index

    def _embed_arrays(self, builder: CodeBuilder) -> int:
        """Embed the captured arrays. Returns the kernel's index, the suffix of their symbols."""
        if builder in self._builders:
            return self._builders.index(builder)
        kernel_index = len(self._builders)
        self._builders.append(builder)
        for index, captured in enumerate(builder.arrays):
            name = f"{CAPTURED_ARRAY_PREFIX}{index}_{kernel_index}"
            content, start = _copy_strided_memory(captured)
            path = self._directory / name
            path.write_bytes(content)
            self._declarations.append(
                platform_codegen.format_embedded_file(self._target, name, path, start)
            )
        return kernel_index


def _wrap_windows_symbol(name: str) -> str:
    """Apply what --wrap does on Linux. The address of a DLL's function has the prefix `__imp_`."""
    function = name.removeprefix("__imp_")
    if function in (*WRAPPED_SYMBOLS, "_assert", "_wassert"):
        return f"{name.removesuffix(function)}__wrap_{function}"
    return name.removeprefix("__real_")


def _format_diagnostics(builder: CodeBuilder) -> dict[str, str | int]:
    diagnostics = [
        format_struct(text=format_string(line), location_id=location_id)
        for location_id, line in builder.source_lines.items()
    ]
    for pickled, message in builder.exceptions.items():
        text, pickle = format_string(message), format_string(pickled)
        diagnostics.append(format_struct(text=text, pickle=pickle, pickle_size=len(pickled)))
    return _format_counted("diagnostic", diagnostics)


def _format_host_function(builder: CodeBuilder | None) -> str:
    if builder is None:
        return "{0}"
    return format_struct(name=format_string(builder.label), **_format_diagnostics(builder))


def _copy_strided_memory(captured: Array) -> tuple[bytes, int]:
    """Return the array's memory at its original strides, and the offset of its first element.

    Gaps are zeroed: they contain other elements of the base array, which must not leak into the
    library.
    """
    if not captured.size or captured.dtype.hasobject:
        return b"", 0
    low, high = np.lib.array_utils.byte_bounds(captured)
    memory, start = bytearray(high - low), captured.ctypes.data - low
    np.ndarray(captured.shape, captured.dtype, memory, start, captured.strides)[...] = captured
    return bytes(memory), start


def _format_constraint(port: TensorParameter, ports: Sequence[TensorParameter]) -> str:
    variables = [other.type.variable for other in ports]
    return format_struct(
        spelling=format_string(port.type.spelling),
        allowed=sum(1 << element.code for element in port.type.elements),
        family=variables.index(port.type.variable) if port.type.variable else -1,
    )


def _format_attribute(attribute: Attribute) -> str:
    default = None if attribute.default is REQUIRED else attribute.default
    array = to_attribute_array(attribute, default, BY_NAME["Float64"])
    return format_struct(
        name=format_string(attribute.name),
        kind=format_string(attribute.kind),
        type=f"ORT_OP_ATTR_{AttributeProto.AttributeType.Name(attribute.onnx_type)}",
        required=attribute.default is REQUIRED,
        default_value=c_initializers.format_tensor(array),
    )


def _format_counted(name: str, items: Iterable[str], struct: str = "") -> dict[str, str | int]:
    """Return the fields `{name}_count` and `{name}s`. The item type `struct` defaults to `name`."""
    elements = list(items)
    array = format_array(f"const ortlab_{struct or name}", elements)
    return {f"{name}_count": len(elements), f"{name}s": array}
