/** The histogram and the color legend. */
import { type Child, h } from "../base/dom";
import { formatCount, formatNumber, getPrecision } from "../components/number_format";
import { getValueColor, INFINITY_COLOR, NAN_COLOR, OUTLIER_FACTOR, toCssColor } from "./colors";
import type { Rgb } from "./colors";
import type { Histogram, Rendering, Tensor } from "./types";

const renderAxisLabels = (...labels: string[]) =>
  h("div.ortlab-tensor-axis-labels.ortlab-muted", ...labels.map((label) => h("span", label)));

function renderHistogram(histogram: Histogram, title: string): Child[] {
  const { counts, low, high, open, isInteger, sampled } = histogram;
  const maxLogCount = Math.log1p(Math.max(...counts));
  const formatValue = (value: number) => formatNumber(value, Math.max(4, getPrecision(low, high)));
  const getBinEdge = (i: number) => low * (1 - i / counts.length) + high * (i / counts.length);
  const formatLowerEdge = (i: number) => (i === 0 && open[0] ? "…" : formatValue(getBinEdge(i)));
  const formatUpperEdge = (i: number) =>
    i === counts.length - 1 && open[1] ? "…" : formatValue(getBinEdge(i + 1) - Number(isInteger));
  const bars = counts.map((binCount, i) => {
    const bar = h("i");
    bar.style.height = binCount ? `max(2px, ${(100 * Math.log1p(binCount)) / maxLogCount}%)` : "0";
    const range = `${formatLowerEdge(i)} to ${formatUpperEdge(i)}`;
    return h("span", { title: `${range}: ${formatCount(binCount, "value")}` }, bar);
  });
  const first = formatValue(low) + (open[0] ? " and below" : "");
  const last = formatValue(high - Number(isInteger)) + (open[1] ? " and above" : "");
  return [
    h("div.ortlab-muted", `${title}, log counts${sampled ? " of a sample" : ""}`),
    h("div.ortlab-tensor-histogram", { role: "img", "aria-label": "Histogram" }, ...bars),
    renderAxisLabels(first, last),
  ];
}

function renderColorScale(limit: number, dark: boolean): Child[] {
  const values = [-OUTLIER_FACTOR, -1, -0.5, 0, 0.5, 1, OUTLIER_FACTOR];
  const positions = [0, 14, 32, 50, 68, 86, 100];
  const stops = values.map(
    (value, i) => `${toCssColor(getValueColor(value, 1, dark))} ${positions[i]}%`,
  );
  const strip = h("div.ortlab-tensor-scale", {
    title: `Linear to ±${formatNumber(limit)}, then logarithmic to ${OUTLIER_FACTOR} times that`,
  });
  strip.style.background = `linear-gradient(to right, ${stops.join()})`;
  const labels = renderAxisLabels(formatNumber(-limit), "0", formatNumber(limit));
  labels.style.padding = "0 6%";
  return [strip, labels];
}

function renderSwatch(color: Rgb, label: string): Child {
  const patch = h("i");
  patch.style.background = toCssColor(color);
  return h("span.ortlab-tensor-swatch", patch, label);
}

export function renderSidebar(
  { histogram, text, indices }: Tensor,
  rendering: Rendering,
  dark: boolean,
) {
  const steps = rendering.mode === "grid" ? [1, 1] : rendering.steps;
  const samplingNote =
    rendering.mode === "line"
      ? `Each point spans the range of ${formatCount(steps[1], "value")}.`
      : `Each cell is the most extreme of ${steps.join("×")} values.`;
  const nanSwatch = indices.nan && renderSwatch(NAN_COLOR, "NaN");
  const infinityColor = rendering.mode === "image" ? NAN_COLOR : INFINITY_COLOR;
  return [
    ...(histogram ? renderHistogram(histogram, text ? "Lengths" : "Values") : []),
    ...(rendering.mode === "heatmap" ? renderColorScale(rendering.limit, dark) : []),
    h("div", nanSwatch, indices.inf && renderSwatch(infinityColor, "infinite")),
    steps[0] * steps[1] > 1 && h("p.ortlab-muted", `${samplingNote} Drag to zoom.`),
  ];
}
