"""Conv and ConvTranspose in one and two dimensions, as `fuse` runs them.

A tensor is `[batch, channel, pixel]` or `[batch, pixel, channel]`, and a 1-D one is an image of
width 1. A task takes a block of output rows. `layout` loads its input as `[pixel, channel]`,
`products` multiplies that with the weights that `packing` prepared, and `layout` stores the result.
"""
