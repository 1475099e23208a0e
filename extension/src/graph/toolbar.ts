import type { Channel } from "../base/channel";
import { downloadBlob, h, setChildren } from "../base/dom";
import { showError } from "../base/mount";
import { FAULT_SWATCH } from "../base/op_colors";
import { onThemeChange } from "../base/theme";
import { formatInteger } from "../components/number_format";
import { exportPng, exportSvg } from "./export";
import { getHeatmapSwatch } from "./palette";
import type { Search } from "./search";
import type { Viewport } from "./viewport";

export function createToolbar(
  viewport: Viewport,
  search: Search,
  panel: HTMLElement,
  channel: Channel,
): HTMLElement {
  const { state } = viewport;
  const { title, isOptimized } = state.graph.initialState;
  const createButton = (label: string, tooltip: string, onclick: () => void) =>
    h("button", { title: tooltip, onclick }, label);

  const toggleShapeOps = () => {
    const isVisible = !state.scene.visibility.showsShapeOps;
    void viewport.updateLayout((scene) => scene.setShapeOpsVisible(isVisible));
  };
  const label = `Shape ops (${formatInteger(state.shapeOpCount)})`;
  const shapeOps = createButton(label, "Show the nodes that only compute sizes", toggleShapeOps);
  shapeOps.hidden = !state.shapeOpCount;
  const updateShapeOps = () => (shapeOps.ariaPressed = `${state.scene.visibility.showsShapeOps}`);
  state.onChange(updateShapeOps);
  updateShapeOps();

  const optimized = createButton("Optimised", "Show the model as ONNX Runtime runs it", () => {
    optimized.disabled = true;
    channel
      .request("set_optimized", { optimized: !isOptimized })
      .catch((error) => showError(bar, error))
      .finally(() => (optimized.disabled = false));
  });
  optimized.ariaPressed = String(isOptimized);

  const detailsButton = createButton("Details", "Show the side panel", () => {
    panel.hidden = !panel.hidden;
    detailsButton.ariaPressed = String(!panel.hidden);
  });
  detailsButton.ariaPressed = String(!panel.hidden);

  const formats: Record<string, () => Promise<Blob>> = {
    SVG: () => exportSvg(viewport),
    PNG: () => exportPng(viewport),
  };
  if (channel.isLive)
    formats.HTML = async () =>
      new Blob([await channel.request<string>("export_html")], { type: "text/html" });
  const exportGraph = async () => {
    const format = menu.value;
    menu.selectedIndex = 0;
    downloadBlob(`${title.replace(/\.\w+$/, "")}.${format.toLowerCase()}`, await formats[format]());
  };
  const onchange = () => void exportGraph().catch((error) => showError(bar, error));
  const options = Object.keys(formats).map((format) => h("option", format));
  const placeholder = h("option", { hidden: true }, "Export");
  const menu = h("select", { "aria-label": "Export", onchange }, placeholder, ...options);

  const bar = h(
    "div.ortlab-toolbar",
    search.element,
    createButton("Overview", "Fold back to the first picture (O)", () => viewport.showOverview()),
    createButton("Unfold", "Open everything in the selected scope, or in the model", () =>
      viewport.expandAll(),
    ),
    shapeOps,
    channel.isLive && optimized,
    menu,
    detailsButton,
  );
  return bar;
}

export function createZoomButtons(viewport: Viewport): HTMLElement {
  const { camera } = viewport;
  const createButton = (label: string, text: string, onclick: () => void) =>
    h("button", { title: label, "aria-label": label, onclick }, text);
  return h(
    "div.ortlab-graph-zoom",
    createButton("Zoom in", "+", () => camera.zoomBy(1.25)),
    createButton("Zoom out", "−", () => camera.zoomBy(0.8)),
    createButton("Fit", "Fit", () => viewport.fitScene()),
  );
}

export function createLegend(viewport: Viewport): HTMLElement {
  const { state } = viewport;
  const legend = h("div.ortlab-graph-legend", { hidden: true });
  const updateLegend = () => {
    const { heatmap } = state;
    legend.hidden = !heatmap;
    if (!heatmap) return;
    const stops = heatmap.hasNegatives ? [-1, -0.5, 0, 0.5, 1] : [0, 0.5, 1];
    const gradient = h("i");
    gradient.style.background = `linear-gradient(90deg, ${stops.map((stop) => getHeatmapSwatch(stop, viewport.theme).fill).join()})`;
    const low = heatmap.hasNegatives ? heatmap.formatValue(-state.heatmapScale) : "0";
    const high = heatmap.formatValue(state.heatmapScale);
    const hasScale = state.heatmapScale > 0 || !heatmap.hasNonFinite;
    const fault = h("span.ortlab-graph-swatch", { style: `background:${FAULT_SWATCH.fill}` });
    setChildren(
      legend,
      h("b", heatmap.colors.label),
      ...(hasScale ? [low, gradient, high] : []),
      ...(heatmap.hasNonFinite ? [fault, "infinite or NaN"] : []),
    );
  };
  state.onChange(updateLegend);
  onThemeChange(updateLegend, viewport.signal);
  return legend;
}
