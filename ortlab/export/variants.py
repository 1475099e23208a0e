"""Compiles one variant of a kernel, together with its `setup` and its op's shape function."""

import typing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ortlab.binding.build_key import KeyField, format_build_key
from ortlab.compiler.specialization import CallSignature, Specialization, ValueType
from ortlab.export.export_target import ExportTarget
from ortlab.export.host_functions import HostFunctionBuild, HostFunctionBuilder
from ortlab.export.objects import CodeBuilder, Dependence, ObjectBuilder, ObjectCode
from ortlab.schema.attributes import Attribute
from ortlab.schema.element_types import STRING, get_element_type


class Variant(NamedTuple):
    """The specializations that one call selects. The kernel's lacks the type of the state."""

    kernel: Specialization
    setup: Specialization | None = None
    shape_function: Specialization | None = None

    @property
    def input_ranks(self) -> list[int | None]:
        """The rank that each input must have, or None if the code handles any."""
        pairs = zip(self.kernel.inputs, (self.setup or self.kernel).inputs, strict=True)
        return [other.rank if operand.rank is None else operand.rank for operand, other in pairs]


@dataclass(frozen=True)
class Build:
    variant: Variant
    key: str
    code: list[ObjectCode]  # One per CPU level.
    example: CallSignature | None
    setup: HostFunctionBuild | None
    shape_function: HostFunctionBuild | None  # For the lowest CPU level only.


@dataclass(frozen=True)
class KernelBuilders:
    kernel_builder: ObjectBuilder
    setup_builder: HostFunctionBuilder | None
    shape_builder: HostFunctionBuilder | None

    @property
    def host_builders(self) -> list[HostFunctionBuilder]:
        return [builder for builder in (self.setup_builder, self.shape_builder) if builder]

    def get_variant(self, call: CallSignature) -> Variant:
        return Variant(
            self.kernel_builder.kernel.get_specialization(call),
            self.setup_builder.specialize_call(call) if self.setup_builder else None,
            self.shape_builder.specialize_call(call) if self.shape_builder else None,
        )

    def compile_build(
        self, variant: Variant, call: CallSignature | None, target: ExportTarget
    ) -> Build:
        """`call` may be None only if there are no host functions."""
        specialization, setup, shape_function = variant.kernel, None, None
        if call and self.shape_builder:
            shape_function = self.shape_builder.get_or_compile(call, target.with_lowest_level())
        if call and self.setup_builder:
            setup = self.setup_builder.get_or_compile(call, target)
            if specialization.state:  # A C kernel reads the state's types at run time.
                specialization = replace(specialization, state=setup.result_type)
        code = self.kernel_builder.compile_objects(specialization, target)
        return Build(variant, self.get_build_key(variant), code, call, setup, shape_function)

    def get_dependence(self, attribute: Attribute) -> Dependence:
        """Return the strongest dependence on `attribute` among the functions."""
        builders: list[CodeBuilder] = [self.kernel_builder, *self.host_builders]
        dependences = (builder.get_dependence(attribute) for builder in builders)
        return max(dependences, key=typing.get_args(Dependence).index)

    def get_build_key(self, variant: Variant) -> str:
        """Return the key that the library computes for the nodes that match `variant`."""
        codes = ((o.port.name, o.element.code if o.element else 0) for o in variant.kernel.operands)
        fields = [KeyField(name, "operand", code) for name, code in codes]
        for index, attribute in enumerate(self.kernel_builder.signature.attributes):
            # A host function's type comes first, since a C kernel's has no rank.
            values = (item.attributes[index] for item in reversed(variant) if item)
            value = next((value for value in values if value.kind != "none"), ValueType("none"))
            dependence = self.get_dependence(attribute)
            text = value.constant if isinstance(value.constant, str) else None
            is_dtype = isinstance(value.constant, np.dtype)
            element = get_element_type(value.constant) if is_dtype else value.element
            if not element and value.kind != "none" and dependence != "element":
                element = STRING  # Any type marks the attribute as present.
            code = element.code if element else 0
            fields.append(KeyField(attribute.name, dependence, code, value.rank, text))
        return format_build_key(fields)
