import { type Category, FAULT_SWATCH, getCategorySwatch, SOLID_COLORS } from "../base/op_colors";
import type { Swatch } from "../base/op_colors";
import { COPY_COLOR } from "../base/providers";
import type { Theme } from "../base/theme";
import type { Op, Tensor } from "./graph";

export const CATEGORY_NAMES: Record<Category, string> = {
  linear: "Matrix and convolution",
  normalize: "Normalisation",
  activation: "Activation",
  reduce: "Reduction and pooling",
  math: "Arithmetic",
  move: "Shape and indexing",
  quantize: "Type conversion",
  control: "Control flow and calls",
  custom: "ortlab op",
  copy: "Copy between devices",
};

export const getOpSwatch = (op: Op, theme: Theme): Swatch =>
  op.status === "unimplemented" ? FAULT_SWATCH : getCategorySwatch(op.category, theme);

export const isSolid = (category: Category) => category in SOLID_COLORS;

export const MATCH_COLOR = "#e3a008";

export const getEdgeColor = (theme: Theme) => (theme.dark ? "#7d8794" : "#7b8594");

export const getOutlineColor = (theme: Theme) => (theme.dark ? "#56606d" : "#b4bbc6");

export const getCustomOpColor = (theme: Theme) => (theme.dark ? "#ff86d4" : SOLID_COLORS.custom!);

export const getCopyColor = (theme: Theme) => (theme.dark ? "#bb9bff" : COPY_COLOR);

const STUB_COLORS = ["#b86e00", "#1098ad", "#9c36b5", "#2f9e44", "#748294", "#5c7cfa", "#b08800"];
export const getStubColor = (tensor: Tensor) => STUB_COLORS[tensor.index % STUB_COLORS.length];

/** `fraction` maps -1 to blue, 0 to the background color and 1 to amber. NaN is a fault. */
export function getHeatmapSwatch(fraction: number, theme: Theme): Swatch {
  if (Number.isNaN(fraction)) return FAULT_SWATCH;
  const low = theme.dark ? [48, 54, 64] : [244, 242, 236];
  const middle = fraction < 0 ? [110, 165, 225] : theme.dark ? [138, 98, 36] : [250, 200, 105];
  const high = fraction < 0 ? [24, 80, 170] : theme.dark ? [255, 190, 70] : [150, 84, 0];
  const magnitude = Math.abs(fraction);
  const [from, to, t] =
    magnitude < 0.5 ? [low, middle, 2 * magnitude] : [middle, high, 2 * magnitude - 1];
  const [r, g, b] = from.map((value, index) => Math.round(value + (to[index] - value) * t));
  return {
    fill: `rgb(${r},${g},${b})`,
    text: 0.3 * r + 0.59 * g + 0.11 * b > 140 ? "#1c2128" : "#ffffff",
  };
}
