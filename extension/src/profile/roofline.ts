/** The roofline plot: each node's arithmetic rate against its FLOPs per byte, on log axes. */
import { h } from "../base/dom";
import { formatDuration, formatNumber } from "../components/number_format";
import type { Estimate, NodeTime } from "./types";

const MARGIN = { left: 48, right: 12, top: 18, bottom: 20 };
const MAX_POINTS = 1000;

function createShape(tag: string, attributes: Record<string, string | number>, text?: string) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  if (text) element.textContent = text;
  return element;
}

/** Maps `values` and a margin around them to the pixels from `start` to `stop`. */
function createLogScale(values: number[], start: number, stop: number) {
  const [low, high] = [Math.min(...values) / 2, Math.max(...values) * 2];
  const toPixel = (value: number) =>
    start + (Math.log(value / low) / Math.log(high / low)) * (stop - start);
  const ticks = [];
  for (let power = Math.ceil(Math.log10(low)); 10 ** power <= high; power++)
    ticks.push(10 ** power);
  return { low, high, ticks, toPixel };
}

const isPlottable = ({ flops, bytes, limit_seconds, gflops_per_second }: Estimate) =>
  Boolean(flops && bytes && limit_seconds && gflops_per_second);
const getIntensity = ({ flops, bytes }: Estimate) => flops! / bytes!;
const getLimitRate = ({ flops, limit_seconds }: Estimate) => flops! / limit_seconds! / 1e9;

export class Roofline {
  readonly element = h("div.ortlab-roofline");

  constructor(
    private readonly nodes: NodeTime[],
    private readonly getColor: (opType: string) => string,
    private readonly onSelect: (node: number) => void,
  ) {}

  /** The roof is that of `focus`, since bandwidth depends on the working set. */
  draw(selected: Set<number>, focus?: Estimate, isFocusFused = false): void {
    const { nodes, element } = this;
    const { clientWidth: width, clientHeight: height } = element;
    if (!width) return;
    // Nodes are sorted by time, so the fastest ones are dropped.
    const indices = [...nodes.keys()]
      .filter((i) => isPlottable(nodes[i]))
      .filter((i, rank) => rank < MAX_POINTS || selected.has(i));
    if (!indices.length)
      return element.replaceChildren(h("p.ortlab-muted", "No node has FLOPs and a limit to plot."));
    const points: Estimate[] = indices.map((i) => nodes[i]);
    const roof = focus && isPlottable(focus) ? focus : points[0];
    const [peak, bandwidth] = [roof.peak_gflops_per_second!, roof.peak_gigabytes_per_second!];
    const intensities = [...points, roof].map(getIntensity);
    const rates = points.flatMap((point) => [point.gflops_per_second!, getLimitRate(point)]);
    const [bottom, right, ridge] = [height - MARGIN.bottom, width - MARGIN.right, peak / bandwidth];
    const x = createLogScale([...intensities, ridge * 2], MARGIN.left, right);
    const y = createLogScale([...rates, peak], bottom, MARGIN.top);

    const svg = createShape("svg", { width, height, role: "img" });
    svg.ariaLabel = "Roofline plot";
    const addLine = (kind: string, x1: number, y1: number, x2: number, y2: number) =>
      svg.append(createShape("line", { class: `ortlab-roofline-${kind}`, x1, y1, x2, y2 }));
    const addText = (text: string, left: number, top: number, anchor: string) =>
      svg.append(createShape("text", { x: left, y: top, "text-anchor": anchor }, text));
    for (const tick of x.ticks) {
      addLine("grid", x.toPixel(tick), MARGIN.top, x.toPixel(tick), bottom);
      if (x.toPixel(tick) < right - 90)
        addText(formatNumber(tick), x.toPixel(tick), bottom + 14, "middle");
    }
    for (const tick of y.ticks) {
      addLine("grid", MARGIN.left, y.toPixel(tick), right, y.toPixel(tick));
      addText(formatNumber(tick), MARGIN.left - 5, y.toPixel(tick) + 4, "end");
    }
    addText("GFLOP/s", 6, 12, "start");
    addText("FLOPs a byte", right, bottom + 14, "end");
    const limits = `${formatNumber(bandwidth)} GB/s at this working set, ${formatNumber(peak)} GFLOP/s`;
    addText(`Limits: ${limits}`, right, 12, "end");
    const [start, peakY] = [Math.max(x.low, y.low / bandwidth), y.toPixel(peak)];
    addLine("roof", x.toPixel(start), y.toPixel(start * bandwidth), x.toPixel(ridge), peakY);
    addLine("roof", x.toPixel(ridge), peakY, right, peakY);

    const getPosition = (point: Estimate, rate = point.gflops_per_second!) =>
      [x.toPixel(getIntensity(point)), y.toPixel(rate)] as const;
    const maxSeconds = nodes[indices[0]].seconds!;
    indices.sort((a, b) => Number(selected.has(a)) - Number(selected.has(b)));
    for (const index of indices) {
      const node = nodes[index];
      const [cx, cy] = getPosition(node);
      const target = isFocusFused ? roof : node;
      if (selected.has(index)) addLine("gap", cx, cy, ...getPosition(target, getLimitRate(target)));
      const r = 3 + 4 * Math.sqrt(node.seconds! / maxSeconds);
      const circle = createShape("circle", { cx, cy, r, "data-node": node.name });
      circle.style.fill = this.getColor(node.op_type);
      circle.toggleAttribute("data-selected", selected.has(index));
      const title = `${node.name} (${node.op_type}): ${formatDuration(node.seconds!)}`;
      circle.append(createShape("title", {}, title));
      circle.addEventListener("click", () => this.onSelect(index));
      svg.append(circle);
    }
    element.toggleAttribute("data-has-selection", selected.size > 0);
    element.replaceChildren(svg);
  }
}
