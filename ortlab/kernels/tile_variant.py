"""A kernel with one of its candidate tile sizes, for `check` and `tune` to pin in a session."""

from ortlab.binding import ExecutionPlan, Node, PendingCall
from ortlab.compiler.block_options import TileSizes
from ortlab.kernels.base import Kernel
from ortlab.kernels.compiled import CompiledKernel


class TileVariant(Kernel):
    """It shares the builds of `kernel`, since tile sizes are run-time values."""

    def __init__(self, kernel: Kernel, tile: TileSizes) -> None:
        self.kernel, self.tile = kernel, tile
        self.name, self.language, self.source = kernel.name, kernel.language, kernel.source
        self.device = kernel.device

    def create_plan(self, node: Node, call: PendingCall) -> ExecutionPlan:
        plan = self.kernel.create_plan(node, call)
        plan.set_tile_sizes(self.tile)
        return plan


def get_tile_candidates(kernel: Kernel) -> list[TileSizes]:
    """The first is the default. For a kernel without `tile=`, it is the only one, and empty."""
    return kernel.convention.blocks.tile_candidates if isinstance(kernel, CompiledKernel) else [()]


def format_tile(tile: TileSizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in tile)
