/** The graph view: assembles its components, and synchronizes selection and colors with Python. */
import type { Channel, Mount } from "../base/channel";
import { h } from "../base/dom";
import { showError } from "../base/mount";
import { Graph, type InitialState } from "./graph";
import "./graph.css";
import { type Colors, Heatmap } from "./heatmap";
import { listenToKeyboard } from "./keyboard";
import { Panel } from "./panel";
import { Placement, type PlacementOverlay } from "./placement";
import { listenToPointer } from "./pointer";
import { Search } from "./search";
import { State } from "./state";
import { createLegend, createToolbar, createZoomButtons } from "./toolbar";
import { Viewport } from "./viewport";

/** Jupyter's server drops the kernel's connection at a message of 10 MiB. */
const MAX_MESSAGE_BYTES = 9e6;

export const mountGraph: Mount<InitialState> = async ({ root, initialState, channel, signal }) => {
  const state = new State(new Graph(initialState));
  const viewport = new Viewport(state, signal);
  const search = new Search(viewport);
  const panel = new Panel(viewport, channel).element;
  listenToPointer(viewport);
  listenToKeyboard(viewport, () => search.input.focus());
  const legend = createLegend(viewport);
  // These are beside the canvas, where they cannot cover a node.
  const rail = h("div.ortlab-graph-rail", viewport.minimap.canvas, createZoomButtons(viewport));
  let placement: Placement | undefined; // The latest, whichever layout completes last.
  watchOverlay<PlacementOverlay>(state, channel, "_placement_overlay", (overlay) => {
    placement = overlay && new Placement(state.graph, overlay);
    void viewport.updateLayout((scene) => scene.setPlacement(placement));
  });
  watchOverlay<Colors>(state, channel, "_colors", (colors) =>
    state.setHeatmap(colors && new Heatmap(state.graph, colors)),
  );
  syncSelection(viewport, channel);

  root.classList.add("ortlab-graph");
  root.append(
    createToolbar(viewport, search, panel, channel),
    h("div.ortlab-graph-body", h("div.ortlab-graph-main", viewport.element, rail, legend), panel),
  );
  const updateHeight = () => {
    const height = channel.get<number | undefined>("height"); // A page or a tab has none.
    root.style.height = height ? `${height}px` : "100%";
  };
  channel.watch("height", updateHeight);
  updateHeight();
  // A canvas has no DOM elements to query, so tests and scripts find boxes through this.
  Object.assign(root, { ortlabViewport: viewport });
  await viewport.firstFrame;
};

function syncSelection(viewport: Viewport, channel: Channel): void {
  const { state } = viewport;
  let isSyncing = false;
  const guardReentry = (action: () => void) => () => {
    if (isSyncing) return;
    isSyncing = true;
    try {
      action();
    } finally {
      isSyncing = false;
    }
  };
  const pushPorts = () => {
    const ports = state.selection.filter(({ kind }) => kind === "input" || kind === "output");
    const names = ports.map(({ name }) => name);
    if (names.join() !== (channel.get<string[] | undefined>("_selected_ports") ?? []).join())
      channel.set("_selected_ports", names);
  };
  const pullTrait = guardReentry(() => {
    state.selectItems(state.resolveNames(channel.get<string[]>("selection")));
    pushPorts();
    if (viewport.camera.width) viewport.revealItems(state.selection);
  });
  const pushSelection = guardReentry(() => {
    const { selectedNames } = state;
    const isWithinLimit = new Blob([JSON.stringify(selectedNames)]).size < MAX_MESSAGE_BYTES;
    // Python ignores the ports while a node is selected, so this order fetches tensors only once.
    if (!selectedNames.length) pushPorts();
    channel.set("selection", isWithinLimit ? selectedNames : []);
    pushPorts();
    if (!isWithinLimit)
      showError(viewport.element, "This selection is too large to send, so Python's is empty.");
  });
  channel.watch("selection", pullTrait);
  state.onChange((change) => change === "selection" && pushSelection());
  if (channel.get<string[]>("selection").length) pullTrait();
}

/** Watches a trait that refers to this graph's items by index. */
function watchOverlay<T extends { revision: number }>(
  state: State,
  channel: Channel,
  name: string,
  apply: (overlay: T | undefined) => void,
): void {
  let applied: T | undefined;
  const pullTrait = () => {
    const overlay = channel.get<T | null>(name);
    const current = overlay?.revision === state.graph.initialState.revision ? overlay : undefined;
    if (current !== applied) apply((applied = current));
  };
  channel.watch(name, pullTrait);
  pullTrait();
}
