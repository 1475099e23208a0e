/** The profile view: hints, timeline, table, and the details of the selected node. */
import type { Channel, Context, Mount } from "../base/channel";
import { type Child, downloadBlob, h, onResize, setChildren, throttleToFrame } from "../base/dom";
import { getCategoryColor } from "../base/op_colors";
import { onThemeChange } from "../base/theme";
import { sumBy } from "../base/util";
import { createLatestTaskRunner, createSelect, createToggleGroup } from "../components/controls";
import { formatCount, formatDuration } from "../components/number_format";
import { Table } from "../components/table";
import { createProviderTag, getProviderGroup } from "./colors";
import { renderInlineCode, renderNodeDetails } from "./details";
import { Headroom } from "./headroom";
import "./profile.css";
import { createColumns, type Grouping, GROUPINGS, groupRows, renderChange, type Row } from "./rows";
import { Sweep } from "./sweep";
import { Timeline } from "./timeline";
import type { InitialState, NodeTime, Spans } from "./types";

const MAX_LISTED_RUNS = 200;

/** A selection holds node names of the original model, so that the graph view can share it. */
const getSourceNames = ({ name, sources }: NodeTime) => (sources.length ? sources : [name]);

class ProfileView {
  private readonly initialState: InitialState;
  private readonly channel: Channel;
  private readonly getColor: (opType: string) => string;
  private readonly timeline: Timeline;
  private readonly table: Table<Row>;
  private readonly headroom: Headroom;
  private readonly details = h("div.ortlab-profile-details");
  private readonly sweeps = new Map<NodeTime, Sweep>();
  private readonly runLatest: ReturnType<typeof createLatestTaskRunner>;
  private grouping: Grouping = "node";
  private isHeadroomShown = false;
  private filter = "";
  /** Node indices. More specific than `selection`, since several nodes can share their sources. */
  private selected = new Set<number>();

  constructor({ root, initialState, channel, signal }: Context<InitialState>) {
    this.initialState = initialState;
    this.channel = channel;
    this.runLatest = createLatestTaskRunner(root);
    const getCategory = (opType: string) => initialState.categories[opType] ?? "math";
    this.getColor = (opType) => getCategoryColor(getCategory(opType));
    this.timeline = new Timeline(initialState.nodes, getCategory, (node) =>
      this.selectNodes(node === null ? [] : [node], false),
    );
    const order = { title: initialState.before === null ? "Time" : "Change", descending: true };
    this.table = new Table<Row>(order, (row) => this.selectNodes(row.members, true));
    const headroom = (this.headroom = new Headroom(
      initialState.nodes,
      channel,
      this.getColor,
      (nodes) => this.selectNodes(nodes, true),
    ));
    root.classList.add("ortlab-profile");
    setChildren(
      root,
      this.renderHeader(),
      initialState.loadWarning && h("div.ortlab-profile-busy", initialState.loadWarning),
      this.renderProviderTotals(),
      ...initialState.dropped.map((note) => h("div.ortlab-profile-note.ortlab-muted", note)),
      ...this.renderHints(),
      this.timeline.element,
      headroom.roofline.element,
      this.renderTableToolbar(),
      this.table.element,
      headroom.cellOutput,
      this.details,
    );
    this.timeline.setSpans(initialState.spans);
    this.updateTable();
    this.pullSelection();
    channel.watch("selection", () => this.pullSelection());
    const redraw = () => {
      this.timeline.updateTheme();
      headroom.drawPlot();
      for (const sweep of this.sweeps.values()) sweep.drawPlot();
    };
    redraw();
    onResize(root, redraw, signal);
    onThemeChange(throttleToFrame(redraw), signal);
  }

  private renderHeader(): Child {
    const { seconds, before, runs, threads, recordedRuns, medianRun, nodes } = this.initialState;
    const nodeSeconds = sumBy(nodes, ({ seconds }) => seconds ?? 0);
    const description = `${formatDuration(nodeSeconds)} in nodes; median of ${formatCount(runs, "run")}, ${formatCount(threads, "thread")}`;
    const { timeline, channel } = this;
    const listedRuns = [...Array(Math.min(recordedRuns, MAX_LISTED_RUNS)).keys()];
    const otherRuns = listedRuns.filter((i) => i !== medianRun);
    const options: [string, string][] = [
      [String(medianRun), `${medianRun} (median)`],
      ["null", "all"],
      ...otherRuns.map((i): [string, string] => [String(i), String(i)]),
    ];
    const loadRun = (value: string) =>
      this.runLatest(async () => {
        const run = value === "null" ? null : Number(value);
        timeline.setSpans(await channel.request<Spans>("get_spans", { run }));
        this.renderSelection(false);
      });
    const saveTrace = async () => {
      const trace = await channel.request<Uint8Array<ArrayBuffer>>("export_trace");
      downloadBlob("trace.json", new Blob([trace]));
    };
    const onclick = () => this.runLatest(saveTrace);
    return h(
      "div.ortlab-toolbar",
      h("b", `${formatDuration(seconds)} a run`),
      before !== null && renderChange(seconds, before),
      before !== null && h("span", `from ${formatDuration(before)}`),
      h(
        "span.ortlab-muted.ortlab-profile-help",
        { title: `${description}. The rest of a run is mostly the profiler's own cost.` },
        description,
      ),
      createSelect("Run", options, String(medianRun), loadRun),
      h("button", { "aria-label": "Zoom in", onclick: () => timeline.zoomBy(2) }, "+"),
      h("button", { "aria-label": "Zoom out", onclick: () => timeline.zoomBy(0.5) }, "−"),
      h("button", { onclick: () => timeline.fitAll() }, "Fit"),
      h("button", { title: "A Chrome trace, which Perfetto opens", onclick }, "Save trace"),
    );
  }

  /** The time on each provider, and in the copies between them. */
  private renderProviderTotals(): Child {
    const { nodes, providers } = this.initialState;
    if (!providers.length) return false;
    const rows = groupRows(nodes, "provider", "").filter(({ seconds }) => seconds !== null);
    const renderTotal = ({ first, seconds, members }: Row) => {
      const text = ` ${formatDuration(seconds!)} in ${formatCount(members.length, "node")}`;
      return h("span", createProviderTag(getProviderGroup(first), providers), text);
    };
    return h("div.ortlab-profile-note.ortlab-profile-providers", ...rows.map(renderTotal));
  }

  /** One hint for each op type: that of its slowest node. */
  private renderHints(): Child[] {
    const { nodes } = this.initialState;
    const nodesWithHints = nodes.filter(({ hint }) => hint).sort((a, b) => b.seconds! - a.seconds!);
    return [...new Set(nodesWithHints.map(({ op_type }) => op_type))].slice(0, 3).map((opType) => {
      const [node, ...others] = nodesWithHints.filter(({ op_type }) => op_type === opType);
      return h(
        "div.ortlab-profile-note.ortlab-profile-hint",
        h("button", { onclick: () => this.selectNodes([nodes.indexOf(node)], true) }, node.name),
        ...renderInlineCode(` ${node.hint}`),
        others.length > 0 &&
          h("span.ortlab-muted", ` Hints on ${formatCount(others.length, `more ${opType} node`)}.`),
      );
    });
  }

  private renderTableToolbar(): Child {
    const oninput = (event: Event) => {
      this.filter = (event.target as HTMLInputElement).value;
      this.updateTable();
    };
    const setMode = (mode: Grouping | "headroom") => {
      this.isHeadroomShown = mode === "headroom";
      if (mode !== "headroom") this.grouping = mode;
      this.updateTable();
      this.timeline.updateTheme(); // It cannot draw while it is hidden.
    };
    const hasBatches = this.initialState.nodes.some(({ batches }) => batches);
    const { provider, ...base } = GROUPINGS;
    const groupings = this.initialState.providers.length ? { ...base, provider } : base;
    const note = hasBatches
      ? "Thread lanes show ortlab's ops only. "
      : "No ortlab op ran on the CPU, so no thread lanes. ";
    const help = `${note}Ctrl+wheel zooms.`;
    return h(
      "div.ortlab-toolbar",
      createToggleGroup<Grouping | "headroom">(
        "Group by",
        { ...groupings, headroom: "Headroom" },
        this.grouping,
        setMode,
      ),
      this.headroom.kindMenu,
      h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput }),
      h("span.ortlab-muted.ortlab-profile-help", { title: help }, help),
    );
  }

  private updateTable(): void {
    const { headroom, isHeadroomShown, table } = this;
    const [shown, other] = isHeadroomShown ? [headroom.table, table] : [table, headroom.table];
    other.element.replaceWith(shown.element);
    this.timeline.element.hidden = isHeadroomShown;
    for (const element of [headroom.roofline.element, headroom.kindMenu, headroom.cellOutput])
      element.hidden = !isHeadroomShown;
    if (isHeadroomShown) return headroom.showRows(this.filter);
    const { nodes } = this.initialState;
    const columns = createColumns(this.initialState, this.grouping, this.getColor);
    this.table.setData(columns, groupRows(nodes, this.grouping, this.filter));
  }

  private get selection(): string[] {
    const { nodes } = this.initialState;
    return [...new Set([...this.selected].flatMap((i) => getSourceNames(nodes[i])))];
  }

  private selectNodes(nodes: number[], shouldReveal: boolean): void {
    this.selected = new Set(nodes);
    this.renderSelection(shouldReveal);
    this.channel.set("selection", this.selection);
  }

  /** Applies a selection from Python or from another view. */
  private pullSelection(): void {
    const names = new Set(this.channel.get<string[]>("selection"));
    const current = this.selection;
    if (current.length === names.size && current.every((name) => names.has(name))) return;
    const { nodes } = this.initialState;
    const isSelected = (i: number) =>
      [nodes[i].name, ...nodes[i].sources].some((name) => names.has(name));
    this.selected = new Set([...nodes.keys()].filter(isSelected));
    this.renderSelection(true);
  }

  private renderSelection(shouldReveal: boolean): void {
    const { selected, timeline, initialState } = this;
    timeline.setSelected(selected);
    this.headroom.setSelected(selected);
    this.table.markSelected(({ members }) =>
      this.grouping !== "node" && selected.size > 1
        ? members.length === selected.size && members.every((i) => selected.has(i))
        : members.some((i) => selected.has(i)),
    );
    // Nodes are sorted by time: the lowest index is the slowest of a fused node and its helpers.
    const first = [...selected].reduce((a, b) => Math.min(a, b), Infinity);
    const node = initialState.nodes[first];
    if (!node || this.selection.length > getSourceNames(node).length)
      return setChildren(this.details);
    if (shouldReveal) timeline.revealNode(first);
    if (node.batches && !this.sweeps.has(node))
      this.sweeps.set(node, new Sweep(node, this.channel));
    const sweep = this.sweeps.get(node);
    const details = renderNodeDetails(node, timeline.describeSlowestBatch(first));
    setChildren(this.details, details, sweep?.element);
    sweep?.drawPlot();
  }
}

export const mountProfile: Mount<InitialState> = (context) => void new ProfileView(context);
