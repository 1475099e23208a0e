"""The color of each category of op, as in `extension/src/base/op_colors.ts`."""

# In order of priority, for a scope that contains several.
SOLID_COLORS = {
    "custom": "#c2188c",
    "unimplemented": "#cf222e",
    "linear": "#2f62b8",
    "normalize": "#12796f",
    "activation": "#b9501c",
    "reduce": "#4a7a26",
    "control": "#6a4bb5",
}
CATEGORY_COLORS = SOLID_COLORS | {
    "copy": "#7c3aed",
    "math": "#c9d0da",
    "move": "#e6d3a8",
    "quantize": "#d8c9f0",
}
