/** The timeline: nodes above, and below them each batch on the lane of its thread. */
import { h, resetCanvas, throttleToFrame } from "../base/dom";
import { type Category, getCategorySwatch } from "../base/op_colors";
import { FONT, getTheme, type Theme } from "../base/theme";
import { clamp } from "../base/util";
import { getPointerPosition, Tooltip } from "../components/controls";
import * as numbers from "../components/number_format";
import { SLOW_BATCH_SWATCH } from "./colors";
import type { Lane, NodeTime, Spans } from "./types";

const LEFT_MARGIN = 68;
const RIGHT_MARGIN = 10;
const AXIS_HEIGHT = 22;
const MIN_VIEW_LENGTH = 0.5;

/** A lane with `maxEnd`, the running maximum of its span ends, for binary search. */
type Track = Lane & { maxEnd: Float64Array };
type Hit = { track: Track; i: number };

/** The first index from `low` whose value is greater than `limit`. */
function upperBound(sorted: Float64Array, limit: number, low = 0): number {
  let high = sorted.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] > limit) high = middle;
    else low = middle + 1;
  }
  return low;
}

function formatItemRange({ batches }: Lane, i: number): string {
  const [first, last] = [batches!.begin[i], batches!.end[i] - 1];
  return last > first ? `items ${first} to ${last}` : `item ${first}`;
}

export class Timeline {
  private readonly canvas = h("canvas", {
    tabindex: 0,
    role: "img",
    "aria-label": "Timeline. Plus and minus zoom, the arrows move, and 0 shows all.",
    onpointerdown: (event: PointerEvent) => this.onPointerDown(event),
    onpointermove: (event: PointerEvent) => this.onPointerMove(event),
    onpointerup: (event: PointerEvent) => this.onPointerUp(event),
    onpointerleave: () => this.tooltip.hide(),
    ondblclick: (event: MouseEvent) => this.zoomToSpan(this.hitTest(event)),
    onwheel: (event: WheelEvent) => this.onWheel(event),
    onkeydown: (event: KeyboardEvent) => this.onKeyDown(event),
  });
  private readonly tooltip = new Tooltip();
  readonly element = h("div.ortlab-timeline", this.canvas, this.tooltip.element);
  private readonly redraw = throttleToFrame(() => this.drawTimeline());
  private readonly categories: Category[];
  private theme: Theme = getTheme(this.element);
  private tracks: Track[] = [];
  private length = 1;
  private from = 0;
  private to = 1;
  private selected = new Set<number>();
  private drag?: { x: number; from: number; hasMoved: boolean };

  constructor(
    private readonly nodes: NodeTime[],
    getCategory: (opType: string) => Category,
    private readonly onSelect: (node: number | null) => void,
  ) {
    this.categories = nodes.map(({ op_type }) => getCategory(op_type));
  }

  private get width(): number {
    return Math.max(1, this.canvas.clientWidth - LEFT_MARGIN - RIGHT_MARGIN);
  }

  private get laneHeight(): number {
    return clamp(Math.floor(260 / this.tracks.length), 12, 26);
  }

  setSpans({ length, lanes }: Spans): void {
    this.tracks = lanes.map((lane) => {
      let latest = 0;
      const maxEnd = lane.start.map((t, i) => (latest = Math.max(latest, t + lane.length[i])));
      return { ...lane, maxEnd };
    });
    this.length = Math.max(length, MIN_VIEW_LENGTH);
    this.canvas.style.height = `${AXIS_HEIGHT + lanes.length * this.laneHeight + 4}px`;
    this.fitAll();
  }

  setSelected(selected: Set<number>): void {
    this.selected = selected;
    this.redraw();
  }

  /** Zooms to a call of `node`, unless one is already fully visible and wide enough. */
  revealNode(node: number): void {
    const track = this.tracks.find((candidate) => candidate.node.includes(node));
    if (!track) return;
    const visible = track.node.indexOf(node, upperBound(track.maxEnd, this.from));
    const [start, length] = [track.start[visible], track.length[visible]];
    const isFullyVisible = start >= this.from && start + length <= this.to;
    if (!isFullyVisible || length < (this.to - this.from) / 8) {
      this.zoomToSpan({ track, i: isFullyVisible ? visible : track.node.indexOf(node) });
    }
  }

  /** Describes the longest batch of `node` in the displayed runs. */
  describeSlowestBatch(node: number): string | undefined {
    let best: Hit | undefined;
    for (const track of this.tracks.filter(({ batches }) => batches)) {
      track.node.forEach((owner, i) => {
        if (owner !== node || (best && best.track.length[best.i] >= track.length[i])) return;
        best = { track, i };
      });
    }
    if (!best) return undefined;
    const { track, i } = best;
    return `${formatItemRange(track, i)} on ${track.label}, ${numbers.formatDuration(track.length[i] / 1e6)}`;
  }

  fitAll(): void {
    this.setRange(0, this.length);
  }

  zoomBy(factor: number, anchor = 0.5): void {
    const span = this.to - this.from;
    const next = Math.max(MIN_VIEW_LENGTH, span / factor);
    this.setRange(this.from + anchor * (span - next), next);
  }

  updateTheme(): void {
    this.theme = getTheme(this.element);
    this.drawTimeline();
  }

  private setRange(from: number, span: number): void {
    span = clamp(span, MIN_VIEW_LENGTH, this.length);
    this.from = clamp(from, 0, this.length - span);
    this.to = this.from + span;
    this.element.dataset.view = `${this.from} ${this.to}`;
    this.redraw();
  }

  private zoomToSpan(hit: Hit | undefined): void {
    if (!hit) return this.fitAll();
    const length = Math.max(1, hit.track.length[hit.i]);
    this.setRange(hit.track.start[hit.i] - 0.25 * length, 1.5 * length);
  }

  private drawTimeline(): void {
    const context = resetCanvas(this.canvas);
    const { theme, width, laneHeight, from, to } = this;
    const bottom = AXIS_HEIGHT + this.tracks.length * laneHeight;
    Object.assign(context, { font: `11px ${FONT}`, textBaseline: "middle", textAlign: "left" });
    this.tracks.forEach(({ label, batches }, row) => {
      context.fillStyle = batches ? theme.panel : theme.background;
      context.fillRect(LEFT_MARGIN, AXIS_HEIGHT + row * laneHeight + 1, width, laneHeight - 2);
      context.fillStyle = theme.muted;
      context.fillText(label, 8, AXIS_HEIGHT + (row + 0.5) * laneHeight, LEFT_MARGIN - 10);
    });
    const digits = numbers.getPrecision(from, to);
    for (const tick of numbers.computeTicks(from, to, width / 110)) {
      const x = Math.round(LEFT_MARGIN + ((tick - from) / (to - from)) * width);
      context.fillStyle = theme.border;
      context.fillRect(x, 5, 1, bottom - 5);
      context.fillStyle = theme.muted;
      if (x < width + 24) context.fillText(numbers.formatDuration(tick / 1e6, digits), x + 4, 11);
    }
    this.tracks.forEach((track, row) =>
      this.drawTrack(context, track, AXIS_HEIGHT + row * laneHeight + 1),
    );
  }

  /** Draws at most a span or two for each pixel, so the cost does not depend on their number. */
  private drawTrack(context: CanvasRenderingContext2D, track: Track, top: number): void {
    const { width, from, to, selected } = this;
    const scale = width / (to - from);
    const height = this.laneHeight - 2;
    let i = upperBound(track.maxEnd, from);
    while (i < track.start.length && track.start[i] < to) {
      const left = Math.max(0, Math.floor((track.start[i] - from) * scale));
      const end = Math.min(width, Math.floor((track.start[i] + track.length[i] - from) * scale));
      const size = Math.max(1, end - left);
      const node = track.node[i];
      const isDimmed = selected.size > 0 && !selected.has(node);
      // Alternating opacity distinguishes batches that are too narrow for a gap.
      context.globalAlpha = isDimmed ? 0.3 : track.batches && size <= 2 && i % 2 ? 0.55 : 1;
      const { fill, text } = track.batches?.slow[i]
        ? SLOW_BATCH_SWATCH
        : getCategorySwatch(this.categories[node], this.theme);
      context.fillStyle = fill;
      context.fillRect(LEFT_MARGIN + left, top, size > 2 ? size - 1 : size, height);
      if (size > 34) {
        context.fillStyle = isDimmed ? this.theme.text : text;
        context.globalAlpha = isDimmed ? 0.55 : 1;
        const isFitting = (text: string) => context.measureText(text).width < size - 8;
        const label = this.getLabels(track, i).find(isFitting);
        if (label) context.fillText(label, LEFT_MARGIN + left + 4, top + height / 2 + 0.5);
      }
      i = size > 1 ? i + 1 : upperBound(track.maxEnd, from + (left + 1) / scale, i + 1);
    }
    context.globalAlpha = 1;
  }

  /** Candidate labels for a span, longest first. */
  private getLabels(track: Track, i: number): string[] {
    const { name, op_type } = this.nodes[track.node[i]];
    if (!track.batches)
      return name.toLowerCase().includes(op_type.toLowerCase())
        ? [name, op_type]
        : [`${op_type} ${name}`, op_type];
    const fullLabel = formatItemRange(track, i);
    return [fullLabel, fullLabel.replace(/^\w+ /, "").replace(" to ", "–")];
  }

  private hitTest(event: MouseEvent): Hit | undefined {
    const [x, y] = getPointerPosition(this.canvas, event);
    const track = this.tracks[Math.floor((y - AXIS_HEIGHT) / this.laneHeight)];
    if (!track || x < LEFT_MARGIN) return undefined;
    const pixel = (this.to - this.from) / this.width;
    const time = this.from + (x - LEFT_MARGIN) * pixel;
    const after = upperBound(track.start, time);
    const getDistance = (i: number) =>
      Math.max(track.start[i] - time, time - track.start[i] - track.length[i]);
    const neighbors = [after - 1, after, upperBound(track.maxEnd, time)];
    const candidates = neighbors.filter((i) => getDistance(i) < 2 * pixel);
    if (!candidates.length) return undefined;
    return { track, i: candidates.find((i) => getDistance(i) <= 0) ?? candidates[0] };
  }

  private onPointerDown(event: PointerEvent): void {
    if (event.button !== 0) return;
    this.drag = { x: event.clientX, from: this.from, hasMoved: false };
    this.canvas.setPointerCapture(event.pointerId);
  }

  private onPointerMove(event: PointerEvent): void {
    const { drag } = this;
    const hit = drag ? undefined : this.hitTest(event);
    if (drag && (drag.hasMoved ||= Math.abs(event.clientX - drag.x) > 3)) {
      const span = this.to - this.from;
      this.setRange(drag.from + ((drag.x - event.clientX) / this.width) * span, span);
    }
    if (!hit) return this.tooltip.hide();
    const { track, i } = hit;
    const { name, op_type, calls = 1 } = this.nodes[track.node[i]];
    const description = track.batches
      ? `${formatItemRange(track, i)} on ${track.label}`
      : op_type + (calls > 1 ? `, one of ${numbers.formatCount(calls, "call")}` : "");
    this.tooltip.show(
      ...getPointerPosition(this.canvas, event),
      h("div", h("b", numbers.formatDuration(track.length[i] / 1e6)), ` ${description}`),
      h("div.ortlab-muted", `${name}, run ${track.run[i]}`),
    );
  }

  private onPointerUp(event: PointerEvent): void {
    const isClick = this.drag?.hasMoved === false;
    this.drag = undefined;
    const hit = this.hitTest(event);
    if (isClick) this.onSelect(hit ? hit.track.node[hit.i] : null);
  }

  private onWheel(event: WheelEvent): void {
    // Until the timeline is clicked, a plain wheel scrolls the notebook past it.
    if (!event.ctrlKey && !event.metaKey && !this.canvas.matches(":focus")) return;
    event.preventDefault();
    const span = this.to - this.from;
    this.setRange(this.from + (event.deltaX / this.width) * span, span);
    const [x] = getPointerPosition(this.canvas, event);
    this.zoomBy(Math.exp(-event.deltaY / 300), (x - LEFT_MARGIN) / this.width);
  }

  private onKeyDown(event: KeyboardEvent): void {
    const span = this.to - this.from;
    const action = {
      "+": () => this.zoomBy(2),
      "=": () => this.zoomBy(2),
      "-": () => this.zoomBy(0.5),
      "0": () => this.fitAll(),
      ArrowLeft: () => this.setRange(this.from - span / 4, span),
      ArrowRight: () => this.setRange(this.from + span / 4, span),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }
}
