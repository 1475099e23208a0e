/** Navigation state: the displayed window of a tensor, and its cursor. */
import { clamp } from "../base/util";
import type { DisplayMode, Pair, Window } from "./types";

const GRID_SIZE: Pair = [12, 8];
const JUMP_WINDOW_SIZE: Pair = [32, 64];

export class Navigation {
  window: Window;
  /** Whether the element at `cursor` is selected. Otherwise `cursor` only identifies the slice. */
  hasSelection = false;

  constructor(
    readonly shape: number[],
    initialWindow: Window,
  ) {
    this.window = structuredClone(initialWindow);
  }

  /** The row and column of `cursor`. */
  get element(): Pair {
    const { cursor, row, column } = this.window;
    return [row === null ? 0 : cursor[row], column === null ? 0 : cursor[column]];
  }

  get isZoomed(): boolean {
    const { row, column, rows, columns, mode } = this.window;
    const coversAxis = (axis: number | null, [from, to]: Pair) => to - from === this.getSize(axis);
    const coversRows = mode === "line" || coversAxis(row, rows);
    return mode !== "grid" && !(coversRows && coversAxis(column, columns));
  }

  /** The axes that are not plotted, and those that a grid pages through. */
  get sliderAxes(): number[] {
    const { mode, row, column, channel } = this.window;
    const hasColor = channel !== null && this.shape[channel] >= 3;
    const plottedAxes = {
      heatmap: [row, column],
      line: [column],
      image: [row, column, hasColor ? channel : null],
      grid: [row, column].filter((axis, i) => this.getSize(axis) <= GRID_SIZE[i]),
    }[mode];
    return [...this.shape.keys()].filter(
      (axis) => this.shape[axis] > 1 && !plottedAxes.includes(axis),
    );
  }

  getSize(axis: number | null): number {
    return axis === null ? 1 : this.shape[axis];
  }

  resetZoom(): void {
    const { mode, row, column } = this.window;
    if (mode === "grid") this.centerWindow(GRID_SIZE);
    else this.setRanges([0, this.getSize(row)], [0, this.getSize(column)]);
  }

  setRanges(rows: Pair, columns: Pair): void {
    this.window = { ...this.window, rows, columns };
  }

  setMode(mode: DisplayMode): void {
    const { row, column, channel } = this.window;
    const isChannelAxis = (size: number, axis: number) =>
      (size === 3 || size === 4) && axis !== row && axis !== column;
    const guess = this.shape.findLastIndex(isChannelAxis);
    this.window = { ...this.window, mode, channel: channel ?? (guess < 0 ? null : guess) };
    this.resetZoom();
  }

  /** Assigns `role` to `axis`. If it had another role, the displaced axis takes that one. */
  setAxis(role: "row" | "column" | "channel", axis: number | null): void {
    const window = { ...this.window };
    for (const other of ["row", "column", "channel"] as const) {
      if (axis !== null && window[other] === axis) window[other] = this.window[role];
    }
    this.window = { ...window, [role]: axis };
    this.resetZoom();
  }

  setIndex(axis: number, index: number): void {
    this.window = { ...this.window, cursor: this.window.cursor.with(axis, index) };
    if (this.window.mode === "grid") this.resetZoom();
  }

  selectElement([i, j]: Pair): void {
    const { row, column, cursor } = this.window;
    this.hasSelection = true;
    const moved = cursor.map((index, axis) => (axis === row ? i : axis === column ? j : index));
    this.window = { ...this.window, cursor: moved };
  }

  /** Moves the cursor, and the window too if the cursor would leave it. */
  moveCursor(rowOffset: number, columnOffset: number): void {
    const { row, column, rows, columns } = this.window;
    const clampIndex = (i: number, axis: number | null) => clamp(i, 0, this.getSize(axis) - 1);
    const i = clampIndex(this.element[0] + rowOffset, row);
    const j = clampIndex(this.element[1] + columnOffset, column);
    this.selectElement([i, j]);
    if (i < rows[0] || i >= rows[1] || j < columns[0] || j >= columns[1]) {
      this.centerWindow([rows[1] - rows[0], columns[1] - columns[0]]);
    }
  }

  jumpTo(cursor: number[]): void {
    this.hasSelection = true;
    this.window = { ...this.window, cursor };
    this.centerWindow(this.window.mode === "grid" ? GRID_SIZE : JUMP_WINDOW_SIZE);
  }

  private centerWindow(extent: Pair): void {
    const [rows, columns] = [this.window.row, this.window.column].map((axis, k): Pair => {
      const last = this.getSize(axis) - extent[k];
      const from = clamp(this.element[k] - Math.floor(extent[k] / 2), 0, last);
      return [from, Math.min(this.getSize(axis), from + extent[k])];
    });
    this.setRanges(rows, columns);
  }
}
