/** The color of each category of op, in every view, as in `widgets/op_colors.py`. */
import { COPY_COLOR } from "./providers";
import type { Theme } from "./theme";

export type Category =
  | "linear"
  | "normalize"
  | "activation"
  | "reduce"
  | "move"
  | "quantize"
  | "control"
  | "math"
  | "copy"
  | "custom";

export interface Swatch {
  fill: string;
  text: string;
}

/** Red is reserved for faults: errors, mismatches and ops that nothing implements. */
export const FAULT_SWATCH: Swatch = { fill: "#cf222e", text: "#ffffff" };

/** Compute-heavy ops have solid colors; arithmetic and data movement have pale ones. */
export const SOLID_COLORS: Partial<Record<Category, string>> = {
  linear: "#2f62b8",
  normalize: "#12796f",
  activation: "#b9501c",
  reduce: "#4a7a26",
  control: "#6a4bb5",
  custom: "#c2188c",
  copy: COPY_COLOR,
};
const PALE_COLORS: Partial<Record<Category, [light: string, dark: string]>> = {
  math: ["#c9d0da", "#4d5766"],
  move: ["#e6d3a8", "#665634"],
  quantize: ["#d8c9f0", "#564a75"],
};

export function getCategorySwatch(category: Category, theme: Theme): Swatch {
  const solid = SOLID_COLORS[category];
  if (solid) return { fill: solid, text: "#ffffff" };
  return { fill: PALE_COLORS[category]![Number(theme.dark)], text: theme.text };
}

/** A CSS color that follows the theme, so its element need not be redrawn. */
export const getCategoryColor = (category: Category) =>
  SOLID_COLORS[category] ?? `light-dark(${PALE_COLORS[category]!.join()})`;
