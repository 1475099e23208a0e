"""Execution plans: what the runtime needs to run one node with one kernel."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

from ortlab.binding import cuda
from ortlab.binding.arrays import Array, TensorRecords
from ortlab.binding.ffi import ffi, get_address, get_constant
from ortlab.schema.element_types import BY_CODE, ELEMENT_TYPES

UNLIMITED = 2**63 - 1

Side = Literal["start", "end"]

_WIDENED_TYPES = sum(1 << t.code for t in ELEMENT_TYPES if t.compute_type is not t)


@dataclass(frozen=True)
class KernelFault:
    """A failure in machine code. See `ortlab_fault`."""

    text: str
    location_id: int
    pickle: bytes
    frames: tuple[int, ...]


class GuardPageConfig:
    """Runs with read-only inputs, and each tensor against an inaccessible page at one `side`.

    With `once_per_shape`, it skips the input shapes on which a run has passed; see `shape_set.c`.
    """

    def __init__(
        self, side: Side = "end", *, fill: int = 0xFF, once_per_shape: bool = False
    ) -> None:
        guard_side = get_constant(f"guard_{side}")
        self._passed = ffi.new("ortlab_shape_set *") if once_per_shape else ffi.NULL
        self.record = ffi.new("ortlab_guard_config *", [guard_side, fill, self._passed])


@dataclass(frozen=True)
class LoopMode:
    """How the runtime's loop slices a compiled kernel's operands. See `ortlab_plan`."""

    loops: bool = False
    elementwise: bool = False
    over: tuple[int, ...] = ()
    accesses_full_tensors: bool = False
    tile_sizes: tuple[tuple[str, int], ...] = ()  # For each of `over`; the size is 0 if untiled.
    reduced_axis_count: int = 0
    # For each output of a block kernel: its reduction or "none", and its mutated input or -1.
    output_modes: tuple[tuple[str, int], ...] = ()


def _hash_integers(attributes: Sequence[Array | None]) -> int:
    integers = [
        value.tobytes() if value is not None and value.dtype.kind in "iub" else None
        for value in attributes
    ]
    return hash(tuple(integers)) % 2**64 if integers else 0


class ExecutionPlan:
    def __init__(
        self,
        name: str,
        address: int,
        *,
        slicing: LoopMode = LoopMode(),
        attributes: Sequence[Array | None] = (),
        state: Sequence[Array | None] = (),
        ranks: Sequence[int | None] = (),
        keeps_heap: bool = False,
        explain: Callable[[KernelFault], str] = lambda fault: fault.text,
    ) -> None:
        self.name, self.explain_fault = name, explain
        self.is_reusable = True  # False if valid for one call, as when `setup` reads the inputs.
        self.owned: list[Any] = []  # Objects that must outlive every call that uses this plan.
        self.on_release = ExitStack()
        self._ranks, self._state_count = ranks, len(state)
        record = self.record = ffi.new("ortlab_plan *")
        record.kernel, record.native = ffi.cast("ortlab_kernel", address), True
        record.max_elements, record.widened = UNLIMITED, _WIDENED_TYPES
        record.attributes = self._retain(TensorRecords(attributes)).pointer
        record.state = self._retain(TensorRecords(state)).pointer
        record.shape_seed, record.keeps_heap = _hash_integers(attributes), keeps_heap
        record.loops, record.elementwise = slicing.loops, slicing.elementwise
        record.accesses_full_tensors = slicing.accesses_full_tensors
        record.over_count = len(slicing.over)
        record.over = self._retain(ffi.new("int64_t[]", slicing.over))
        self._axis_names = [axis_name for axis_name, _ in slicing.tile_sizes]
        record.tile_sizes = self._retain(ffi.new("int64_t[]", len(slicing.over)))
        self.set_tile_sizes(slicing.tile_sizes)
        record.reduced_axis_count = slicing.reduced_axis_count
        if modes := [(get_constant(f"reduce_{name}"), i) for name, i in slicing.output_modes]:
            record.output_modes = self._retain(ffi.new("ortlab_output_mode[]", modes))
            record.output_mode_count = len(modes)
        if any(rank is not None for rank in ranks):
            required_ranks = [-1 if rank is None else rank for rank in ranks]
            record.ranks = self._retain(ffi.new("int64_t[]", required_ranks))

    def _retain(self, resource: Any) -> Any:
        self.owned.append(resource)
        return resource

    def upload_state(self, *, records_too: bool) -> None:
        """Move the state's arrays to the GPU. Device code needs their records there too."""

        def upload_buffer(pointer: Any, size: int) -> Any:
            copy = cuda.DeviceBuffer(get_address(pointer), size)
            self.on_release.callback(copy.close)
            return ffi.cast("void *", copy.handle)

        state, count = self.record.state, self._state_count
        for tensor in (record for record in state[0:count] if record.type):
            byte_count = tensor.size * BY_CODE[tensor.type].dtype.itemsize
            tensor.origin, tensor.data = tensor.data, upload_buffer(tensor.data, byte_count)
            if records_too:
                tensor.shape = upload_buffer(tensor.shape, 8 * tensor.rank)
        if records_too:
            self.record.state = upload_buffer(state, count * ffi.sizeof("ortlab_tensor"))

    def set_guard_pages(self, config: GuardPageConfig | None) -> None:
        if config and self.record.native:
            self.record.guard_config = self._retain(config).record

    def set_tile_sizes(self, tile_sizes: Sequence[tuple[str, int]]) -> None:
        """Replace the block size of each named dimension, with one of the kernel's candidates."""
        for name, size in tile_sizes:
            self.record.tile_sizes[self._axis_names.index(name)] = size

    def restrict_inputs(self, element_counts: range, batch_count: int) -> None:
        """Limit the plan to these total input sizes. A `batch_count` of 0 is automatic."""
        self.record.min_elements = element_counts.start
        self.record.max_elements = element_counts.stop - 1
        self.record.batches = batch_count

    def matches_inputs(self, element_count: int, shapes: Sequence[tuple[int, ...] | None]) -> bool:
        ranks = zip(self._ranks, shapes, strict=False)
        has_ranks = all(rank is None or rank == len(shape or ()) for rank, shape in ranks)
        return has_ranks and self.record.min_elements <= element_count <= self.record.max_elements
