/** Draws a heatmap, an image or a line, and maps canvas points to elements. */
import { resetCanvas } from "../base/dom";
import { FONT, type Theme } from "../base/theme";
import { clamp } from "../base/util";
import { computeTicks, formatNumber, getPrecision } from "../components/number_format";
import { getValueColor, INFINITY_COLOR, NAN_COLOR, OUTLIER_FACTOR, toCssColor } from "./colors";
import type { Heatmap, Image, Line, Pair, Plot, Window } from "./types";

type Context = CanvasRenderingContext2D;

const MARGIN = { left: 56, top: 8, right: 14, bottom: 22 };
const MAX_CELL_SIZE = 44;
const MAX_RINGS = 100;
/** More outliers than this are visible without rings, which would cover one another. */
const MAX_SPARSE_OUTLIERS = 20;

/** The mapping from a window's elements to canvas coordinates. */
export class PlotArea {
  readonly left = MARGIN.left;
  readonly top = MARGIN.top;
  readonly width: number;
  readonly height: number;
  readonly window: Window;

  constructor(canvas: HTMLCanvasElement, window: Window) {
    this.window = window;
    this.width = Math.max(1, canvas.clientWidth - MARGIN.left - MARGIN.right);
    this.height = Math.max(1, canvas.clientHeight - MARGIN.top - MARGIN.bottom);
    const [rows, columns] = [window.rows, window.columns].map(([from, to]) => to - from);
    if (window.mode === "image") {
      const scale = Math.min(this.width / columns, this.height / rows);
      [this.width, this.height] = [columns * scale, rows * scale];
    } else if (window.mode === "heatmap") {
      this.width = Math.min(this.width, columns * MAX_CELL_SIZE);
      this.height = Math.min(this.height, rows * MAX_CELL_SIZE);
    }
  }

  toX(column: number): number {
    const [from, to] = this.window.columns;
    return this.left + ((column - from) / (to - from)) * this.width;
  }

  toY(row: number): number {
    const [from, to] = this.window.rows;
    return this.top + ((row - from) / (to - from)) * this.height;
  }

  containsPoint(x: number, y: number): boolean {
    const [offsetX, offsetY] = [x - this.left, y - this.top];
    return offsetX >= 0 && offsetX < this.width && offsetY >= 0 && offsetY < this.height;
  }

  /** The row and column nearest to a point. */
  findElement(x: number, y: number): Pair {
    const toIndex = (fraction: number, [from, to]: Pair) =>
      clamp(Math.floor(from + fraction * (to - from)), from, to - 1);
    return [
      toIndex((y - this.top) / this.height, this.window.rows),
      toIndex((x - this.left) / this.width, this.window.columns),
    ];
  }
}

export function drawPlot(
  canvas: HTMLCanvasElement,
  window: Window,
  rendering: Plot,
  hasSelection: boolean,
  theme: Theme,
): PlotArea {
  const context = resetCanvas(canvas);
  const area = new PlotArea(canvas, window);
  context.font = `11px ${FONT}`;
  if (rendering.mode === "line") drawLine(context, area, rendering, theme);
  else drawCells(context, area, rendering, theme);
  context.lineWidth = 1;
  context.strokeStyle = theme.border;
  context.strokeRect(area.left - 0.5, area.top - 0.5, area.width + 1, area.height + 1);
  drawIndices(context, area, theme);
  if (hasSelection) drawCursor(context, area, theme);
  return area;
}

function drawCells(context: Context, area: PlotArea, rendering: Heatmap | Image, theme: Theme) {
  const [rows, columns] = rendering.size;
  const pixels = new ImageData(columns, rows);
  pixels.data.fill(255);
  const outliers: number[] = [];
  for (let i = 0; i < rows * columns; i++) {
    if (rendering.mode === "image") {
      const color = rendering.colors.subarray(3 * i, 3 * i + 3);
      pixels.data.set(color, 4 * i);
      if (NAN_COLOR.every((part, k) => part === color[k])) outliers.push(i);
    } else {
      pixels.data.set(getValueColor(rendering.values[i], rendering.limit, theme.dark), 4 * i);
      if (!(Math.abs(rendering.values[i]) < OUTLIER_FACTOR * rendering.limit)) outliers.push(i);
    }
  }
  const source = new OffscreenCanvas(columns, rows);
  source.getContext("2d")!.putImageData(pixels, 0, 0);
  const { window } = area;
  const height = area.toY(window.rows[0] + rendering.steps[0]) - area.top;
  const width = area.toX(window.columns[0] + rendering.steps[1]) - area.left;
  context.imageSmoothingEnabled = false;
  const box = [area.left, area.top, area.width, area.height] as const;
  context.drawImage(source, 0, 0, area.width / width, area.height / height, ...box);

  // One pixel is easy to miss, and on a narrow canvas it may not be drawn at all.
  if (Math.min(width, height) > (outliers.length > MAX_SPARSE_OUTLIERS ? 1 : 8)) return;
  const stride = Math.ceil(outliers.length / MAX_RINGS);
  for (const i of outliers.filter((_, n) => n % stride === 0)) {
    const x = area.left + Math.min(area.width, ((i % columns) + 0.5) * width);
    const y = area.top + Math.min(area.height, (Math.floor(i / columns) + 0.5) * height);
    const [red, green, blue] = pixels.data.subarray(4 * i);
    context.beginPath();
    context.arc(x, y, 6, 0, 2 * Math.PI);
    strokeWithHalo(context, toCssColor([red, green, blue]), theme);
  }
}

function drawLine(context: Context, area: PlotArea, line: Line, theme: Theme): void {
  const finite = [...line.low, ...line.high].filter(Number.isFinite);
  let [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 0];
  if (low === high) [low, high] = [Math.min(0, low), Math.max(0, high) || 1];
  // Halved, since the span itself can overflow.
  const toY = (value: number) =>
    area.top + 6 + ((high / 2 - value / 2) / (high / 2 - low / 2)) * (area.height - 12);
  const [from, to] = area.window.columns;
  const toX = (i: number) => area.toX(Math.min(to - 0.5, from + (i + 0.5) * line.steps[1]));

  Object.assign(context, { textAlign: "right", textBaseline: "middle" });
  for (const tick of computeTicks(low, high, area.height / 50)) {
    context.fillStyle = tick === 0 ? theme.border : theme.panel;
    context.fillRect(area.left, Math.round(toY(tick)), area.width, 1);
    context.fillStyle = theme.muted;
    const label = formatNumber(tick, getPrecision(low, high));
    context.fillText(label, area.left - 5, toY(tick), area.left - 6);
  }
  const path = new Path2D();
  let isConnected = false;
  for (const [i, minimum] of line.low.entries()) {
    const isFinitePair = Number.isFinite(minimum) && Number.isFinite(line.high[i]);
    if (isFinitePair) {
      path[isConnected ? "lineTo" : "moveTo"](toX(i), toY(minimum));
      path.lineTo(toX(i), toY(line.high[i]));
      context.fillStyle = theme.accent;
      if (!isConnected || line.low.length < area.width / 6) {
        context.fillRect(toX(i) - 1.5, toY(minimum) - 1.5, 3, 3);
      }
    } else {
      context.fillStyle = toCssColor(Number.isNaN(minimum) ? NAN_COLOR : INFINITY_COLOR);
      context.fillRect(toX(i) - 1, area.top, 2, area.height);
    }
    isConnected = isFinitePair;
  }
  Object.assign(context, { strokeStyle: theme.accent, lineWidth: 1.2, lineJoin: "round" });
  context.stroke(path);
}

function drawIndices(context: Context, area: PlotArea, theme: Theme): void {
  const { window } = area;
  const getIntegerTicks = ([from, to]: Pair, maxCount: number) =>
    computeTicks(from, to - 1, maxCount).filter(Number.isInteger);
  Object.assign(context, { fillStyle: theme.muted, textAlign: "center", textBaseline: "top" });
  for (const column of getIntegerTicks(window.columns, area.width / 80)) {
    context.fillText(String(column), area.toX(column + 0.5), area.top + area.height + 6);
  }
  if (window.mode === "line" || window.row === null) return;
  Object.assign(context, { textAlign: "right", textBaseline: "middle" });
  for (const row of getIntegerTicks(window.rows, area.height / 36)) {
    context.fillText(String(row), area.left - 5, area.toY(row + 0.5), area.left - 6);
  }
}

/** Outlines the element `cursor`. */
function drawCursor(context: Context, area: PlotArea, theme: Theme): void {
  const { cursor, row, column, mode } = area.window;
  const [i, j] = [row, column].map((axis) => (axis === null ? 0 : cursor[axis]));
  const x = area.toX(j + 0.5);
  const y = mode === "line" ? area.top + area.height / 2 : area.toY(i + 0.5);
  if (!area.containsPoint(x, y)) return;
  const width = Math.max(7, area.toX(j + 1) - area.toX(j));
  const height = mode === "line" ? area.height : Math.max(7, area.toY(i + 1) - area.toY(i));
  context.beginPath();
  context.rect(x - width / 2, y - height / 2, width, height);
  strokeWithHalo(context, theme.text, theme);
}

/** Strokes the current path with a halo, for contrast on any color. */
function strokeWithHalo(context: Context, color: string, theme: Theme): void {
  Object.assign(context, { strokeStyle: theme.background, lineWidth: 4 }).stroke();
  Object.assign(context, { strokeStyle: color, lineWidth: 2 }).stroke();
}
