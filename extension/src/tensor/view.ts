/** The tensor view: a tab for each array, with its summary, controls and rendering. */
import type { Channel, Mount } from "../base/channel";
import { type Child, h, onResize, setChildren, throttleToFrame } from "../base/dom";
import { getTheme, onThemeChange } from "../base/theme";
import { clamp } from "../base/util";
import { createLatestTaskRunner, createSelect, createToggleGroup } from "../components/controls";
import { abbreviateNames } from "../components/names";
import { renderSidebar } from "./histogram";
import { Navigation } from "./navigation";
import "./tensor.css";
import type { DisplayMode, InitialState, Rendering, Tensor, Window } from "./types";
import { type Probe, renderProbe, Viewport } from "./viewport";

const MODE_LABELS: Record<DisplayMode, string> = {
  heatmap: "Heat map",
  line: "Line",
  image: "Image",
  grid: "Grid",
};
/** Names are abbreviated if together they are longer than this. */
const MAX_TAB_CHARACTERS = 100;
const JUMP_LABELS = { nan: "First NaN", inf: "First infinite", low: "Lowest", high: "Highest" };

/** The summary, controls and plot of one tensor. */
class Panel {
  readonly element = h("div.ortlab-tensor");
  readonly navigation: Navigation;
  private readonly toolbar = h("div.ortlab-toolbar");
  private readonly sliders = h("div.ortlab-tensor-sliders");
  private readonly sidebar = h("div.ortlab-tensor-sidebar");
  private readonly readout = h("output.ortlab-tensor-readout");
  private readonly fitButton = h(
    "button",
    { onclick: () => this.navigate(() => this.navigation.resetZoom()) },
    "Fit",
  );
  private readonly runLatest = createLatestTaskRunner(this.element);
  private readonly viewport: Viewport;
  private current: { window: Window; rendering: Rendering | null };

  constructor(
    readonly tensor: Tensor,
    private readonly channel: Channel,
    signal: AbortSignal,
  ) {
    this.navigation = new Navigation(tensor.shape, tensor.window);
    this.current = tensor;
    this.viewport = new Viewport(tensor, this.navigation, this);
    const statistics = tensor.statistics.map((statistic) => {
      const isWarning = /^[1-9][\d,]* (NaN|infinite)$/.test(statistic);
      return h(isWarning ? "span.ortlab-tensor-warning" : "span", statistic);
    });
    const summary = h("div.ortlab-tensor-summary", h("b", tensor.title), ...statistics);
    setChildren(this.element, summary);
    if (!tensor.rendering) return;
    if (tensor.shape.every((size) => size === 1)) {
      this.element.append(this.viewport.element);
      return;
    }
    const main = h("div.ortlab-tensor-main", this.viewport.element, this.sidebar);
    this.element.append(this.toolbar, main, this.sliders, this.readout);
    this.buildControls();
    onResize(this.viewport.element, () => this.drawTensor(), signal);
  }

  drawTensor(): void {
    const { window, rendering } = this.current;
    if (!rendering) return;
    this.viewport.drawWindow(window, rendering);
    const { dark } = getTheme(this.element);
    setChildren(this.sidebar, ...renderSidebar(this.tensor, rendering, dark));
  }

  probeElement(window: Window, displayed: number | null): Promise<Probe> {
    const text = displayed === null ? null : String(displayed);
    return this.channel.request("probe_element", { name: this.tensor.name, window, shown: text });
  }

  navigate(change: () => void): void {
    change();
    const { navigation } = this;
    const { window } = navigation;
    this.fitButton.disabled = !navigation.isZoomed;
    for (const input of this.sliders.querySelectorAll("input")) {
      input.valueAsNumber = window.cursor[Number(input.dataset.axis)];
    }
    this.runLatest(async () => {
      const { name } = this.tensor;
      const elementWindow = { ...window, row: null, column: null };
      const [rendering, probe] = await Promise.all([
        this.channel.request<Rendering>("render_window", { name, window }),
        navigation.hasSelection ? this.probeElement(elementWindow, null) : null,
      ]);
      this.current = { window, rendering };
      setChildren(this.readout, ...(probe ? renderProbe(probe) : []));
      this.drawTensor();
    });
  }

  /** Like `navigate`, for a `change` that requires different controls. */
  navigateAndRebuild(change: () => void): void {
    const getControls = () => [...this.toolbar.querySelectorAll<HTMLElement>("button, select")];
    const focusedIndex = getControls().findIndex((control) => control.matches(":focus"));
    this.navigate(change);
    this.buildControls();
    getControls()[focusedIndex]?.focus();
  }

  private buildControls(): void {
    const { navigation, tensor } = this;
    const { mode } = navigation.window;
    const jumps = Object.entries(JUMP_LABELS).map(([key, label]) => {
      const cursor = tensor.indices[key as keyof typeof JUMP_LABELS];
      const onclick = () => this.navigate(() => navigation.jumpTo(cursor!));
      if (!cursor || tensor.text) return false;
      return h("button", { title: `[${cursor.join(", ")}]`, onclick }, label);
    });
    const rank = tensor.shape.length;
    this.fitButton.disabled = !navigation.isZoomed;
    setChildren(
      this.toolbar,
      createToggleGroup("Form", MODE_LABELS, mode, (selected) =>
        this.navigateAndRebuild(() => navigation.setMode(selected)),
      ),
      rank > 1 && mode !== "line" && this.renderAxisMenu("row", "Rows"),
      rank > 1 && this.renderAxisMenu("column", mode === "line" ? "Along" : "Columns"),
      rank > 2 && mode === "image" && this.renderAxisMenu("channel", "Colours"),
      h("span.ortlab-spacer"),
      ...jumps,
      this.fitButton,
    );
    setChildren(this.sliders, ...navigation.sliderAxes.map((axis) => this.renderSlider(axis)));
  }

  private renderAxisMenu(role: "row" | "column" | "channel", label: string): Child {
    const { navigation } = this;
    const options = navigation.shape.map((size, i): [string, string] => [
      `${i}`,
      `axis ${i} (${size})`,
    ]);
    if (role === "channel" || navigation.window[role] === null) options.unshift(["null", "none"]);
    return createSelect(label, options, String(navigation.window[role]), (value) =>
      this.navigateAndRebuild(() =>
        navigation.setAxis(role, value === "null" ? null : Number(value)),
      ),
    );
  }

  private renderSlider(axis: number): Child {
    const max = this.tensor.shape[axis] - 1;
    const oninput = (event: Event) => {
      const index = Math.round((event.target as HTMLInputElement).valueAsNumber);
      // `navigate` writes the clamped index back to the field.
      if (!Number.isNaN(index))
        this.navigate(() => this.navigation.setIndex(axis, clamp(index, 0, max)));
    };
    const onblur = (event: Event) =>
      ((event.target as HTMLInputElement).valueAsNumber = this.navigation.window.cursor[axis]);
    const value = this.navigation.window.cursor[axis];
    const shared = { min: 0, max, value, "data-axis": axis, oninput };
    return h(
      "div.ortlab-field",
      h("span.ortlab-muted", `axis ${axis}`),
      h("input", { type: "range", "aria-label": `Axis ${axis}`, ...shared }),
      h("input", { type: "number", "aria-label": `Index on axis ${axis}`, ...shared, onblur }),
      h("span.ortlab-muted", `of ${max + 1}`),
    );
  }
}

export const mountTensors: Mount<InitialState> = ({ root, initialState, channel, signal }) => {
  const body = h("div.ortlab-tensor-body");
  const runLatest = createLatestTaskRunner(body);
  let panel: Panel | undefined;
  const showTensor = (tensor: Tensor) => {
    const previous = panel;
    const next = (panel = new Panel(tensor, channel, signal));
    setChildren(body, next.element);
    next.drawTensor();
    // Tensors of the same shape share the window and cursor, for visual comparison.
    if (tensor.rendering && previous?.tensor.shape.join() === tensor.shape.join()) {
      const { window, hasSelection } = previous.navigation;
      next.navigateAndRebuild(() => Object.assign(next.navigation, { window, hasSelection }));
    }
  };
  const names = initialState.tabs.map(({ name }) => name);
  const shortNames = names.join("").length > MAX_TAB_CHARACTERS ? abbreviateNames(names) : null;
  const tabs = initialState.tabs.map(({ name, caption }) => {
    const onclick = () => {
      for (const other of tabs) other.ariaSelected = String(other === tab);
      runLatest(async () => showTensor(await channel.request<Tensor>("describe_tensor", { name })));
    };
    const selected = String(name === initialState.tensor?.name);
    const tab: HTMLElement = h(
      "button",
      { role: "tab", title: name, "aria-selected": selected, onclick },
      caption && h("span.ortlab-muted", caption),
      h("span.ortlab-tensor-name", h("bdi", { dir: "ltr" }, shortNames?.get(name) ?? name)),
    );
    return tab;
  });
  const hasNames = initialState.tabs.some(({ name }) => name);
  const note = initialState.note ?? (tabs.length === 0 && "No tensors");
  setChildren(
    root,
    note && h("div.ortlab-note", note),
    hasNames && h("div.ortlab-tensor-tabs", { role: "tablist" }, ...tabs),
    body,
  );
  if (initialState.tensor) showTensor(initialState.tensor);
  channel.watch("_busy", () => root.classList.toggle("ortlab-waiting", channel.get("_busy")));
  onThemeChange(
    throttleToFrame(() => panel?.drawTensor()),
    signal,
  );
};
