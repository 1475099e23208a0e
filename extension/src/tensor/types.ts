/** What `ortlab.widgets.tensor.service` sends. */

export type DisplayMode = "heatmap" | "line" | "image" | "grid";
export type Pair = [number, number];
export type Floats = Float32Array | Float64Array;

/** A rectangle in the plane of the axes `row` and `column`, through the element `cursor`. */
export interface Window {
  mode: DisplayMode;
  cursor: number[];
  row: number | null;
  column: number | null;
  rows: Pair;
  columns: Pair;
  channel: number | null;
}

/** A grid of `size` blocks, each of which covers `steps` elements. */
interface Blocks {
  size: Pair;
  steps: Pair;
}

export interface Heatmap extends Blocks {
  mode: "heatmap";
  values: Floats;
  limit: number;
}

export interface Line extends Blocks {
  mode: "line";
  low: Floats;
  high: Floats;
}

export interface Image extends Blocks {
  mode: "image";
  colors: Uint8Array;
}

export interface Grid {
  mode: "grid";
  cells: string[][];
  values: Floats;
  limit: number;
}

export type Plot = Heatmap | Line | Image;
export type Rendering = Plot | Grid;

export interface Histogram {
  counts: number[];
  low: number;
  high: number;
  open: [boolean, boolean];
  isInteger: boolean;
  sampled: boolean;
}

export interface Tensor {
  name: string;
  title: string;
  statistics: string[];
  shape: number[];
  text: boolean;
  indices: Partial<Record<"nan" | "inf" | "low" | "high", number[]>>;
  histogram: Histogram | null;
  window: Window;
  rendering: Rendering | null;
}

export interface InitialState {
  note: string | null;
  tabs: { name: string; caption: string | null }[];
  tensor: Tensor | null;
}
