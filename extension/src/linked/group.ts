/** The views of one run in resizable panes, under a bar that reports their freshness. */
import type { Channel, Mount } from "../base/channel";
import { h, setChildren } from "../base/dom";
import { clamp } from "../base/util";
import { createToggleGroup } from "../components/controls";
import "./linked.css";

interface InitialState {
  title: string;
  /** A widget reference for each of "graph", "main" and, optionally, "detail". */
  panes: Record<string, string>;
  mainKind: "profile" | "comparison";
}

const MAIN_LABELS = { profile: "Timings", comparison: "Errors" };
const [MIN_PERCENT, MAX_PERCENT, KEY_STEP_PERCENT] = [15, 85, 5];

/** A divider that sets the CSS variable `--ortlab-split-<axis>` of `grid`. */
function createSplitter(grid: HTMLElement, axis: "x" | "y", initialPercent: number): HTMLElement {
  const isHorizontal = axis === "y";
  let percent = initialPercent;
  const setPercent = (value: number) => {
    percent = clamp(value, MIN_PERCENT, MAX_PERCENT);
    splitter.ariaValueNow = String(Math.round(percent));
    grid.style.setProperty(`--ortlab-split-${axis}`, `${percent}%`);
  };
  const splitter = h(`div.ortlab-splitter.ortlab-splitter-${axis}`, {
    role: "separator",
    tabindex: 0,
    "aria-label": isHorizontal ? "Resize the tensors" : "Resize the graph",
    "aria-orientation": isHorizontal ? "horizontal" : "vertical",
    onpointerdown: (event: PointerEvent) => splitter.setPointerCapture(event.pointerId),
    onpointermove: (event: PointerEvent) => {
      if (!splitter.hasPointerCapture(event.pointerId)) return;
      const box = grid.getBoundingClientRect();
      setPercent((100 * (event[axis] - box[axis])) / (isHorizontal ? box.height : box.width));
    },
    ondblclick: () => setPercent(initialPercent),
    onkeydown: (event: KeyboardEvent) => {
      const direction = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
      if (!direction) return;
      event.preventDefault();
      setPercent(percent + direction * KEY_STEP_PERCENT);
    },
  });
  setPercent(initialPercent);
  return splitter;
}

/** A popover is in the top layer, so no ancestor in the host's page can clip it. */
function createMaximizeButton(root: HTMLElement): HTMLElement {
  const parent = root.parentElement!;
  const onclick = () => {
    if (root.popover) return root.hidePopover();
    parent.style.minHeight = `${root.offsetHeight}px`; // So that the notebook does not scroll.
    root.popover = "auto";
    root.showPopover();
  };
  const button = h("button", { onclick }, "Maximize");
  root.addEventListener("toggle", () => {
    const isMaximized = root.matches(":popover-open");
    button.textContent = isMaximized ? "Restore" : "Maximize";
    if (isMaximized) return;
    root.popover = null;
    parent.style.minHeight = "";
  });
  return button;
}

function createRerunButton(channel: Channel): HTMLElement {
  const rerun = async () => {
    Object.assign(button, { disabled: true, textContent: "Running…" });
    // A failure is reported by `_run_error` or by the status bar.
    await channel.request("rerun").catch(() => undefined);
    Object.assign(button, { disabled: false, textContent: "Run again" });
  };
  const button = h("button", { onclick: () => void rerun() }, "Run again");
  return button;
}

/** Python clears the error after a successful run, whether or not the button started it. */
function createErrorBanner(channel: Channel): HTMLElement {
  const banner = h("div.ortlab-error", { role: "alert" });
  const updateError = () => {
    const error = channel.get<string>("_run_error");
    Object.assign(banner, { hidden: !error, textContent: error });
  };
  channel.watch("_run_error", updateError);
  updateError();
  return banner;
}

export const mountGroup: Mount<InitialState> = async ({ root, initialState, channel }) => {
  const { title, panes, mainKind } = initialState;
  const grid = h("div.ortlab-panes", { "data-front": "main" });
  const elements = Object.keys(panes).map((role) => h("div.ortlab-pane", { "data-role": role }));
  setChildren(
    grid,
    ...elements,
    createSplitter(grid, "x", 40),
    panes.detail && createSplitter(grid, "y", mainKind === "profile" ? 54 : 44),
  );
  const labels = { graph: "Graph", main: MAIN_LABELS[mainKind] };
  root.classList.add("ortlab-group");
  setChildren(
    root,
    h(
      "div.ortlab-status",
      h("div.ortlab-status-text", h("span.ortlab-group-title", title), channel.statusBar),
      createToggleGroup("Pane", labels, "main", (role) => (grid.dataset.front = role)),
      createRerunButton(channel),
      createMaximizeButton(root),
    ),
    createErrorBanner(channel),
    grid,
  );
  await Promise.all(Object.values(panes).map((pane, i) => channel.renderPane!(pane, elements[i])));
};
