/** A tensor's plot or grid, with its pointer and keyboard handlers. */
import { h, setChildren } from "../base/dom";
import { getTheme } from "../base/theme";
import { createLatestTaskRunner, getPointerPosition, Tooltip } from "../components/controls";
import { formatNumber } from "../components/number_format";
import { renderGrid } from "./grid";
import type { Navigation } from "./navigation";
import { drawPlot, type PlotArea } from "./plot";
import type { Pair, Plot, Rendering, Tensor, Window } from "./types";

export interface Probe {
  index: number[];
  text: string;
}

export interface ViewportHost {
  probeElement(block: Window, displayed: number | null): Promise<Probe>;
  /** Applies `change` to the navigation state, and draws the result. */
  navigate(change: () => void): void;
}

const KEY_OFFSETS: Record<string, Pair> = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
};

export const renderProbe = ({ index, text }: Probe) => [
  h("span.ortlab-muted", `[${index.join(", ")}] `),
  h("code", text),
];

export class Viewport {
  readonly element = h("div.ortlab-tensor-viewport", {
    tabindex: 0,
    onkeydown: (event: KeyboardEvent) => this.onKeyDown(event),
  });
  private readonly canvas = h("canvas", {
    role: "img",
    "aria-label": "Values",
    onpointerdown: (event: PointerEvent) => this.onPointerDown(event),
    onpointermove: (event: PointerEvent) => this.onPointerMove(event),
    onpointerup: (event: PointerEvent) => this.onPointerUp(event),
    onpointerleave: () => this.onPointerLeave(),
    ondblclick: () => this.host.navigate(() => this.navigation.resetZoom()),
  });
  private readonly marquee = h("div.ortlab-tensor-marquee", { hidden: true });
  private readonly tooltip = new Tooltip();
  private readonly runLatest = createLatestTaskRunner(this.tooltip.element);
  private rendered?: { frame: PlotArea; rendering: Plot };
  private dragStart?: Pair;
  private pointer?: Pair;

  constructor(
    private readonly tensor: Tensor,
    private readonly navigation: Navigation,
    private readonly host: ViewportHost,
  ) {}

  drawWindow(window: Window, rendering: Rendering): void {
    const { navigation, element, canvas } = this;
    const theme = getTheme(element);
    element.dataset.mode = rendering.mode;
    if (rendering.mode === "grid") {
      const onSelect = (cell: Pair) => this.host.navigate(() => navigation.selectElement(cell));
      const selected = navigation.hasSelection ? navigation.element : null;
      const grid = renderGrid(this.tensor, window, rendering, selected, theme.dark, onSelect);
      return setChildren(element, grid);
    }
    if (!canvas.parentNode) setChildren(element, canvas, this.marquee, this.tooltip.element);
    const frame = drawPlot(canvas, window, rendering, navigation.hasSelection, theme);
    this.rendered = { frame, rendering };
  }

  private onKeyDown(event: KeyboardEvent): void {
    const step = KEY_OFFSETS[event.key];
    if (!step) return;
    event.preventDefault();
    this.host.navigate(() => this.navigation.moveCursor(...step));
  }

  private onPointerDown(event: PointerEvent): void {
    const point = getPointerPosition(this.canvas, event);
    if (event.button !== 0 || !this.rendered?.frame.containsPoint(...point)) return;
    this.dragStart = point;
    this.canvas.setPointerCapture(event.pointerId);
  }

  private onPointerMove(event: PointerEvent): void {
    const [x, y] = (this.pointer = getPointerPosition(this.canvas, event));
    if (!this.rendered) return;
    const { frame, rendering } = this.rendered;
    if (this.dragStart) {
      const [top, bottom] =
        rendering.mode === "line" ? [frame.top, frame.top + frame.height] : [this.dragStart[1], y];
      this.tooltip.hide();
      this.marquee.hidden = false;
      Object.assign(this.marquee.style, {
        left: `${Math.min(x, this.dragStart[0])}px`,
        top: `${Math.min(top, bottom)}px`,
        width: `${Math.abs(x - this.dragStart[0])}px`,
        height: `${Math.abs(bottom - top)}px`,
      });
    } else if (frame.containsPoint(x, y)) this.showTooltip([x, y], frame, rendering);
    else this.onPointerLeave();
  }

  /** Shows the downsampled value immediately, then the exact value when the kernel replies. */
  private showTooltip(point: Pair, frame: PlotArea, rendering: Plot): void {
    const [block, displayed] = findBlock(frame, rendering, frame.findElement(...point));
    if (displayed !== null)
      this.tooltip.show(...point, h("code", `≈ ${formatNumber(displayed, 5)}`));
    this.runLatest(async () => {
      const probe = await this.host.probeElement(block, displayed);
      if (this.pointer?.join() !== point.join() || this.dragStart) return;
      this.tooltip.show(...point, ...renderProbe(probe));
    });
  }

  private onPointerLeave(): void {
    this.pointer = undefined;
    this.tooltip.hide();
  }

  private onPointerUp(event: PointerEvent): void {
    const [from, to] = [this.dragStart, getPointerPosition(this.canvas, event)];
    this.dragStart = undefined;
    this.marquee.hidden = true;
    if (!from || !this.rendered) return;
    const { frame, rendering } = this.rendered;
    const { navigation } = this;
    const [a, b] = [frame.findElement(...from), frame.findElement(...to)];
    const getRange = (k: number): Pair => [Math.min(a[k], b[k]), Math.max(a[k], b[k]) + 1];
    const isLine = rendering.mode === "line";
    this.host.navigate(() => {
      if (Math.hypot(to[0] - from[0], to[1] - from[1]) < 5) {
        navigation.selectElement([isLine ? navigation.element[0] : b[0], b[1]]);
      } else navigation.setRanges(isLine ? navigation.window.rows : getRange(0), getRange(1));
    });
  }
}

/** The downsampled block that contains `element`, and its displayed value. */
function findBlock({ window }: PlotArea, rendering: Plot, element: Pair): [Window, number | null] {
  const ranges = [window.rows, window.columns];
  const [i, j] = ranges.map(([from], k) => Math.floor((element[k] - from) / rendering.steps[k]));
  const [rows, columns] = [i, j].map((block, k): Pair => {
    const from = ranges[k][0] + block * rendering.steps[k];
    return [from, Math.min(ranges[k][1], from + rendering.steps[k])];
  });
  if (rendering.mode === "line") {
    const [low, high] = [rendering.low[j], rendering.high[j]];
    return [{ ...window, row: null, columns }, -low > high ? low : high];
  }
  const displayed =
    rendering.mode === "heatmap" ? rendering.values[i * rendering.size[1] + j] : null;
  return [{ ...window, rows, columns }, displayed];
}
