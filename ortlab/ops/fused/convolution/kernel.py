"""The part of a convolution that is compiled for each signature. It only calls subroutines."""

from typing import Any

from ortlab.ops.fused.convolution.blocks import Blocks, prepare_block
from ortlab.ops.fused.convolution.packing import Array


def convolve_block(
    index: int, stages: Any, inputs: Any, outputs: Any, weight: Array, state: Any, blocks: Blocks
) -> None:
    """Compute block `index` of `plan_blocks`.

    `stages` is `(load, multiply, store)`; see `layout`. `load` gets `inputs`, and `store` gets
    `outputs`. `weight` has four axes, and `state` is the filters and their matrix.
    """
    load, multiply, store = stages
    block, image, interior = prepare_block(index, state, blocks)
    load(inputs, block.input_origin, interior)
    store(outputs, block.output_origin, multiply(image, weight, state, blocks, block))
