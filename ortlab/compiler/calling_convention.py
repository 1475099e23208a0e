"""The calling convention of compiled kernels: which tensors are sliced, scalar or returned."""

from dataclasses import dataclass, field
from functools import cached_property

from ortlab.binding import LoopMode
from ortlab.compiler.block_options import BlockOptions, count_split_axes
from ortlab.errors import SignatureError
from ortlab.schema.dims import Dim
from ortlab.schema.signature import Signature, TensorParameter


@dataclass(frozen=True)
class CallingConvention:
    signature: Signature
    over: tuple[str, ...] = ()
    has_shape_function: bool = False  # It sizes the dynamic outputs before the kernel runs.
    on_device: bool = False  # The kernel is host code, and gets full tensors in device memory.
    blocks: BlockOptions = field(default_factory=BlockOptions)

    def __post_init__(self) -> None:
        signature = self.signature
        bound = {dim.symbol for port in signature.inputs if port.is_required for dim in port.dims}
        bound |= signature.attribute_symbols.keys() & {
            name for port in signature.inputs for dim in port.dims for name in dim.names
        }
        for name in self.over:
            if name not in bound or self.over.count(name) > 1:
                names = ", ".join(f'"{size}"' for size in signature.symbols if size in bound)
                raise SignatureError(f'`over=` has "{name}"; it takes, once each, any of: {names}')
        self._check_split_outputs("over", self.over)
        self._check_split_outputs("tile", tuple(self.blocks.tile))
        for port in signature.inputs:
            if port.name in self.blocks.mutates and self.is_scalar(port):
                raise SignatureError(
                    f'`mutates=` has "{port.name}", of which the kernel gets one element; '
                    "remove `mutates=`, and compute the output's element"
                )

    def _check_split_outputs(self, option: str, names: tuple[str, ...]) -> None:
        for name in names:
            for port in self.written_outputs:
                count = count_split_axes(port, name, self.over)
                if not count and any(name in dim.names for dim in port.dims):
                    raise SignatureError(
                        f'`{option}=` has "{name}", so every output must have it once, as a '
                        f"dimension or a leading factor of a product; `{port.name}` is {port.type}"
                    )
                if count > 1 or (not count and port.name not in self.blocks.reduce):
                    raise SignatureError(
                        f'`{option}=` has "{name}", so every output must have it once, or the '
                        f"threads would write the same elements; `{port.name}` is {port.type}"
                        + ("" if count else ". To accumulate into it, give `reduce=`")
                    )
        if names and not self.has_loop:
            raise SignatureError(
                f"`{option}=` needs a kernel with loop dimensions, so no output may have a `?` "
                "size, or lack `...` when an input has it; use ctx.parallel_for"
            )

    @cached_property
    def written_outputs(self) -> list[TensorParameter]:
        """The outputs that the kernel computes. The runtime handles an alias of static shape."""
        aliases, outputs = {index for _, index in self.signature.alias}, self.signature.outputs
        return [p for i, p in enumerate(outputs) if i not in aliases or self.is_kernel_allocated(p)]

    @cached_property
    def returned_outputs(self) -> list[TensorParameter]:
        """The written outputs that a Python kernel returns."""
        return [p for p in self.written_outputs if self.is_scalar(p) or self.is_kernel_allocated(p)]

    @cached_property
    def filled_outputs(self) -> list[TensorParameter]:
        """The written outputs that a Python kernel receives as arguments of their own."""
        excluded = [*(port.name for port in self.returned_outputs), *self.blocks.mutates.values()]
        return [port for port in self.written_outputs if port.name not in excluded]

    @property
    def keyword_names(self) -> list[str]:
        """The keyword-only parameters that a Python kernel may declare, other than `state`."""
        attributes = [attribute.name for attribute in self.signature.attributes]
        return [*attributes, *self.size_indices, *self.start_indices, "ctx"]

    @cached_property
    def has_loop(self) -> bool:
        if self.on_device or any(map(self.is_kernel_allocated, self.written_outputs)):
            return False
        if any(port.type.loops for port in self.signature.inputs):
            return all(port.type.loops for port in self.written_outputs)
        return bool(self.over or self.blocks.tile)

    def is_kernel_allocated(self, output: TensorParameter) -> bool:
        """Whether only the kernel determines the output's shape."""
        return output.has_dynamic_shape and not self.has_shape_function

    def is_sliced(self, port: TensorParameter) -> bool:
        is_split = any(dim.split_factors(self.over)[0] for dim in port.dims)
        return self.has_loop and (port.type.loops or is_split or self.is_tiled(port))

    def is_tiled(self, port: TensorParameter) -> bool:
        return any(dim.symbol in self.blocks.tile for dim in port.dims)

    def is_strided(self, port: TensorParameter) -> bool:
        """Whether only the last axis of the port's block is certain to be contiguous."""
        dims = self.get_dims(port) or ()
        if len(dims) < 2 or not self.is_tiled(port):
            return False
        has_over_axis_inside = port.dims[-len(dims) :] != dims
        return has_over_axis_inside or any(dim.symbol in self.blocks.tile for dim in dims[1:])

    def get_dims(self, port: TensorParameter) -> tuple[Dim, ...] | None:
        """The dimensions that the kernel sees, or None if the signature leaves the rank open."""
        if port.has_unknown_rank or (port.type.loops and not self.has_loop):
            return None
        return tuple(filter(None, (dim.split_factors(self.over)[1] for dim in port.dims)))

    def is_scalar(self, port: TensorParameter) -> bool:
        return self.get_dims(port) == ()

    @cached_property
    def is_elementwise(self) -> bool:
        if self.blocks:
            return False
        ports = [*self.signature.inputs, *self.written_outputs]
        return self.has_loop and all(self.is_scalar(port) for port in ports if self.is_sliced(port))

    @cached_property
    def size_indices(self) -> dict[str, int]:
        """The sizes that a kernel can name, with the index of each in the call record."""
        attributes = self.signature.attribute_symbols
        return {
            name.lstrip("?"): index
            for index, name in enumerate(self.signature.symbols)
            if name not in attributes and (self.has_shape_function or not name.startswith("?"))
        }

    @cached_property
    def start_indices(self) -> dict[str, int]:
        """The name of each block offset, with the index of its size in the call record."""
        return {f"{name}_start": self.signature.symbols.index(name) for name in self.blocks.tile}

    @cached_property
    def reduced_dimensions(self) -> list[str]:
        """The `over=` and `tile=` dimensions that a reduced output lacks."""
        outputs = [port for port in self.signature.outputs if port.name in self.blocks.reduce]
        names = [*self.over, *self.blocks.tile]
        return [n for n in names if not all(count_split_axes(p, n, self.over) for p in outputs)]

    def get_loop_mode(self, *, accesses_full_tensors: bool) -> LoopMode:
        signature, blocks = self.signature, self.blocks
        tile_sizes = {name: sizes[0] for name, sizes in blocks.tile.items()}
        axes = sorted([*self.over, *blocks.tile], key=lambda name: name in self.reduced_dimensions)
        sources = {blocks.mutates.get(port.name): i for i, port in enumerate(signature.inputs)}
        modes = [
            (blocks.reduce.get(port.name, "none"), sources.get(port.name, -1))
            for port in signature.outputs
        ]
        return LoopMode(
            self.has_loop,
            self.is_elementwise,
            tuple(map(signature.symbols.index, axes)),
            accesses_full_tensors,
            tuple((name, tile_sizes.get(name, 0)) for name in axes),
            len(self.reduced_dimensions),
            tuple(modes) if blocks else (),
        )
