"""The sizes at which `check` tests a kernel that has `tile=` or `reduce=`."""

from ortlab.compiler.block_options import TileSizes
from ortlab.kernels.base import Kernel
from ortlab.kernels.compiled import CompiledKernel

_REDUCED_SIZE = 4099  # Enough work for the runtime to use several copies of a reduced output.


def list_block_sizes(kernel: Kernel, tile: TileSizes) -> list[dict[str, int]]:
    """Each item sets some dimensions, to span several blocks or several partial reductions."""
    ragged = {name: 2 * size + min(size - 1, size // 2 | 1) for name, size in tile}
    cases = [{name: size + 1} for name, size in tile]
    if tile:
        cases += [{name: 2 * size for name, size in tile}, ragged]
    if isinstance(kernel, CompiledKernel):
        names = kernel.convention.reduced_dimensions
        cases += [{name: max(_REDUCED_SIZE, ragged.get(name, 0))} for name in names]
    return cases
