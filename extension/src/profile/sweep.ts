/** The batch-count control: runs a node again, and plots its time against batches. */
import type { Channel } from "../base/channel";
import { h, resetCanvas, setChildren } from "../base/dom";
import { FONT, getTheme } from "../base/theme";
import { clamp } from "../base/util";
import { createLatestTaskRunner } from "../components/controls";
import { computeTicks, formatCount, formatDuration } from "../components/number_format";
import type { NodeTime, SweepPoint } from "./types";

export class Sweep {
  readonly element = h("div.ortlab-sweep");
  private readonly canvas = h("canvas", {
    role: "img",
    "aria-label": "Time against batches",
    hidden: true,
  });
  private readonly status = h("output");
  private readonly runLatest = createLatestTaskRunner(this.element);
  private points: SweepPoint[] = [];

  constructor(
    private readonly node: NodeTime,
    private readonly channel: Channel,
  ) {
    const input = h("input", { type: "number", min: 1, required: true, "aria-label": "Batches" });
    input.value = String(node.batches);
    const onsubmit = (event: Event) => {
      event.preventDefault();
      this.runSweep([input.valueAsNumber]);
    };
    const onclick = () => this.runSweep(null);
    const rangeButton = h("button", { type: "button", onclick }, "Try a range");
    const label = h("span.ortlab-muted", "Batches");
    const form = h("form", { onsubmit }, label, input, h("button", "Run"), rangeButton);
    setChildren(this.element, form, this.canvas, this.status);
  }

  drawPlot(): void {
    const { canvas, points, node } = this;
    if (!points.length) return;
    const context = resetCanvas(canvas);
    const theme = getTheme(this.element);
    const [left, right, top, bottom] = [58, canvas.clientWidth - 16, 8, canvas.clientHeight - 18];
    const maxBatches = Math.max(2, node.batches!, points.at(-1)!.batches);
    const maxSeconds = 1.1 * Math.max(node.seconds!, ...points.map(({ upper }) => upper)) || 1e-6;
    const toX = (batches: number) =>
      left + 8 + (Math.log(batches) / Math.log(maxBatches)) * (right - left - 8);
    const toY = (seconds: number) => bottom - clamp(seconds / maxSeconds, 0, 1) * (bottom - top);

    Object.assign(context, { font: `11px ${FONT}`, textAlign: "right", textBaseline: "middle" });
    for (const tick of computeTicks(0, maxSeconds, 4)) {
      context.fillStyle = theme.border;
      context.fillRect(left, Math.round(toY(tick)), right - left, 1);
      context.fillStyle = theme.muted;
      context.fillText(formatDuration(tick), left - 5, toY(tick));
    }
    context.textAlign = "center";
    const line = new Path2D();
    let lastLabelX = -Infinity;
    for (const { batches, median, lower, upper } of points) {
      line.lineTo(toX(batches), toY(median));
      context.fillStyle = theme.accent;
      context.fillRect(toX(batches) - 2.5, toY(median) - 2.5, 5, 5);
      context.fillRect(toX(batches) - 0.5, toY(upper), 1, toY(lower) - toY(upper));
      if (toX(batches) - lastLabelX < 26) continue;
      context.fillStyle = theme.muted;
      context.fillText(String(batches), (lastLabelX = toX(batches)), bottom + 11);
    }
    Object.assign(context, { strokeStyle: theme.accent, lineWidth: 1.5 }).stroke(line);
    context.beginPath();
    context.arc(toX(node.batches!), toY(node.seconds!), 5, 0, 2 * Math.PI);
    Object.assign(context, { strokeStyle: theme.text }).stroke();
  }

  private runSweep(counts: number[] | null): void {
    this.status.textContent = "Running…";
    this.runLatest(async () => {
      try {
        const parameters = { node: this.node.name, counts };
        const points = await this.channel.request<SweepPoint[]>("run_sweep", parameters);
        const byCount = new Map([...this.points, ...points].map((point) => [point.batches, point]));
        this.points = [...byCount.values()].sort((a, b) => a.batches - b.batches);
      } finally {
        this.status.textContent = "";
      }
      const best = this.points.reduce((a, b) => (b.median < a.median ? b : a));
      this.status.textContent =
        `Fastest of ${this.points.length} tried: ${formatCount(best.batches, "batch", "batches")}, ` +
        `${formatDuration(best.median)}. The ring is the profile.`;
      this.canvas.hidden = false;
      this.drawPlot();
    });
  }
}
