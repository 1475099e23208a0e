/** The side panel: the model, one node, or a selection of several. */
import type { Channel } from "../base/channel";
import { type Child, h, setChildren } from "../base/dom";
import { COPY_COLOR, createTag } from "../base/providers";
import { deliverCell } from "../components/cells";
import { renderCopyableText } from "../components/controls";
import { formatCount, formatDuration, formatInteger } from "../components/number_format";
import { renderDocumentationHtml } from "./documentation";
import { type Direction, filterDefined, getAncestors } from "./graph";
import type { Item, Op, Tensor } from "./graph";
import { SHORTCUTS } from "./keyboard";
import { countNodes, formatGroupSize, getPortType } from "./node_label";
import { CATEGORY_NAMES, getOpSwatch } from "./palette";
import { type Copy, type ProviderNodes, sumSeconds } from "./placement";
import { formatType, truncateText } from "./text";
import type { Viewport } from "./viewport";

const FUSED_DOMAIN = "ortlab.fused";
const MAX_LISTED = 40;
const UNIMPLEMENTED = "Nothing implements this op. ortlab.missing(model) writes a stub for it.";

interface NodeDetails {
  attributes?: [string, string][];
  /** Its doc string and its metadata. */
  notes?: [string, string][];
}

interface OpDetails {
  /** `doc` and `entries` are HTML, which `widgets/graph/markdown.py` has sanitized. */
  doc?: string;
  entries?: Record<string, string>;
  signature?: string;
  kernels?: { name: string; language: string; source: string; isCurrent: boolean }[];
}

interface WeightDetails {
  statistics: string[];
  histogram: number[];
  values: string;
}

const renderSection = (title: string, ...children: Child[]) =>
  children.some(Boolean) && h("section", h("h4", title), ...children);

function renderTable(rows: [Child, Child][]): Child {
  const cells = rows.flatMap(([key, value]) => [h("span.ortlab-muted", key), h("span", value)]);
  return rows.length > 0 && h("div.ortlab-graph-table", ...cells);
}

const renderDisclosure = (title: string, isOpen: boolean, ...children: Child[]) =>
  h("details", { open: isOpen }, h("summary", title), ...children);

const renderFailure = (...children: Child[]) => h("p.ortlab-graph-failure", ...children);

function renderList<T>(values: T[], renderItem: (value: T) => Child, limit = MAX_LISTED): Child[] {
  const omitted = values.length - limit;
  const note = omitted > 0 && h("div.ortlab-muted", `and ${formatInteger(omitted)} more`);
  return [...values.slice(0, limit).map(renderItem), note];
}

export class Panel {
  readonly element = h("aside.ortlab-graph-panel", { "aria-label": "Details" });

  constructor(
    private readonly viewport: Viewport,
    private readonly channel: Channel,
  ) {
    viewport.state.onChange((change) => {
      if (["selection", "heatmap", "visibility"].includes(change)) this.render();
      if (change === "trace") this.updateTraceButtons();
    });
    this.render();
  }

  private render(): void {
    const { selection } = this.viewport.state;
    const isNode = selection.length === 1 && (selection[0].op || !selection[0].children.length);
    const content = isNode ? this.renderNode(selection[0]) : this.renderSelection(selection);
    setChildren(this.element, ...content);
    this.element.scrollTop = 0;
    this.updateTraceButtons();
  }

  private renderModel(): Child[] {
    const { graph } = this.viewport.state;
    const { title, properties, issues } = graph.initialState;
    const isPort = (item: Item) => !getAncestors(item).some((ancestor) => ancestor.op);
    const getPorts = (kind: string) =>
      graph.items.filter((item) => item.kind === kind && isPort(item));
    const renderPort = (item: Item) => {
      const type = h("code", formatType(getPortType(item)));
      return h("div.ortlab-graph-tensor", this.renderLink(item, item.name), type);
    };
    const renderIssue = ({ message, items }: (typeof issues)[number]) =>
      renderFailure(
        message,
        " ",
        items.length > 0 && this.renderLink(graph.items[items[0]], "Show"),
      );
    return [
      h("h3", title),
      renderSection("Faults", ...renderList(issues, renderIssue)),
      ...this.renderPlacement([graph.root]),
      renderTable(properties),
      renderSection("Inputs", ...renderList(getPorts("input"), renderPort, 8)),
      renderSection("Outputs", ...renderList(getPorts("output"), renderPort, 8)),
      this.renderOps([graph.root]),
      renderDisclosure("Mouse and keyboard", false, renderTable(SHORTCUTS)),
    ];
  }

  private renderSelection(items: Item[]): Child[] {
    if (!items.length) return this.renderModel();
    const { graph, scene } = this.viewport.state;
    const { nodes, parameters } = countNodes(graph, items);
    const [group] = items.length === 1 ? items : [];
    const {
      inputs = [],
      stubs = [],
      outputs = [],
    } = group ? scene.visibility.getBoundary(group) : {};
    return [
      h("h3", group?.name ?? "Selection"),
      group && this.renderBreadcrumbs(group),
      h("p", formatGroupSize(nodes, parameters, group?.note)),
      group && this.renderValue(group),
      ...this.renderPlacement(items),
      this.renderTraceButtons(),
      renderSection("Inputs", ...renderList([...inputs, ...stubs], (t) => this.renderInput(t), 12)),
      renderSection("Outputs", ...renderList(outputs, (t) => this.renderOutput(t), 12)),
      this.renderOps(items),
      nodes > 0 && this.channel.isLive && this.renderRegionButton(),
    ];
  }

  private renderNode(item: Item): Child[] {
    const { graph } = this.viewport.state;
    const { op, index } = item;
    const inputs = item.inputs.map((t, i) => t && this.renderInput(t, op?.parameters[i]));
    const outputs = renderList(filterDefined(item.outputs), (tensor) => this.renderOutput(tensor));
    const sources = graph.initialState.sources[index] ?? [];
    const sourceRows = renderList(sources, (name) => h("div", h("code", name)));
    const domain = op?.domain && h("span.ortlab-muted", op.domain);
    return [
      h("h3", op ? this.renderChip(op) : item.kind, domain),
      h("code", item.name),
      this.renderBreadcrumbs(item),
      ...(graph.issues.get(item) ?? []).map((message) => renderFailure(message)),
      op?.status === "unimplemented" && renderFailure(UNIMPLEMENTED),
      op?.domain === FUSED_DOMAIN && this.channel.isLive && this.renderKernelButton(op),
      this.renderValue(item),
      ...this.renderPlacement([item]),
      this.renderTraceButtons(),
      op && this.renderAsync("get_node_details", { index }, renderAttributes),
      renderSection("Inputs", ...renderList(filterDefined(inputs), (row) => row)),
      renderSection("Outputs", ...outputs),
      sources.join() !== item.name && renderSection("Made from", ...sourceRows),
      op && this.channel.isLive && this.renderRegionButton(),
      op && this.renderAsync<OpDetails>("get_op_details", { index: op.index }, renderDocumentation),
    ];
  }

  private renderChip(op: Op, count?: number): HTMLElement {
    const title = CATEGORY_NAMES[op.category];
    const element = h("span.ortlab-graph-chip", { title }, truncateText(op.type, 60));
    // Both themes are written, so that the panel need not be redrawn when the theme changes.
    const [light, dark] = [false, true].map((isDark) =>
      getOpSwatch(op, { ...this.viewport.theme, dark: isDark, text: "currentcolor" }),
    );
    element.style.background = `light-dark(${light.fill}, ${dark.fill})`;
    element.style.color = light.text;
    if (count) element.append(h("span", formatInteger(count)));
    return element;
  }

  private renderOps(items: Item[]): Child {
    const { graph } = this.viewport.state;
    const getPriority = ([op]: [Op, number]) =>
      Number(op.status === "custom" || op.status === "unimplemented");
    const ops = countNodes(graph, items).ops.sort((a, b) => getPriority(b) - getPriority(a));
    const findNodes = (op: Op) => graph.getSubtrees(items).filter((item) => item.op === op);
    const chips = renderList(ops, ([op, count]) =>
      h("button", { onclick: () => this.selectNodes(findNodes(op)) }, this.renderChip(op, count)),
    );
    return ops.length > 0 && renderSection("Ops", h("div.ortlab-graph-ops", ...chips));
  }

  private selectNodes(nodes: Item[]): void {
    this.viewport.state.selectItems(nodes);
    this.viewport.revealItems(nodes.slice(0, 1));
  }

  private renderPlacement(items: Item[]): Child[] {
    const { placement, scene } = this.viewport.state;
    if (!placement) return [];
    const visibleNodes = scene.visibility.getVisibleItems(items);
    const isSingleNode = items.length === 1 && !items[0].children.length;
    const renderProvider = ({ name, color, nodes }: ProviderNodes) => {
      const tag = createTag(isSingleNode ? name : `${name} ${formatInteger(nodes.length)}`, color);
      return h("button", { onclick: () => this.selectNodes(nodes) }, tag);
    };
    const renderCopy = ({ item, tensor, type, direction, seconds }: Copy) => {
      const tag = createTag(direction.join(" → "), COPY_COLOR);
      const header = h("div", tag, ` ${formatDuration(seconds)}`);
      return h("div.ortlab-graph-tensor", header, this.renderLink(item, tensor), h("code", type));
    };
    const providers = placement.groupByProvider(visibleNodes).map(renderProvider);
    const copies = placement.findAdjacentCopies(visibleNodes);
    const total = `${formatCount(copies.length, "copy", "copies")} between devices, ${formatDuration(sumSeconds(copies))} a run`;
    const summary = copies.length > 1 && h("p", total);
    return [
      providers.length > 0 && renderSection("Runs on", h("div.ortlab-graph-ops", ...providers)),
      renderSection("Copies", summary, ...renderList(copies, renderCopy, 8)),
    ];
  }

  private renderBreadcrumbs(item: Item): Child {
    const ancestors = getAncestors(item).slice(0, -1).reverse();
    const links = ancestors.flatMap((ancestor) => [" › ", this.renderLink(ancestor)]);
    return ancestors.length > 0 && h("div.ortlab-muted", "in ", ...links.slice(1));
  }

  private renderValue(item: Item): Child {
    const { heatmap } = this.viewport.state;
    const value = heatmap?.getValue(item);
    if (!heatmap || value === undefined) return false;
    return renderTable([[heatmap.colors.label, heatmap.formatValue(value)]]);
  }

  private renderTraceButtons(): HTMLElement {
    const { state } = this.viewport;
    const createButton = (direction: Direction) => {
      const onclick = () => state.toggleTrace(direction);
      return h("button", { "data-direction": direction, onclick }, `Trace ${direction}`);
    };
    return h("div.ortlab-graph-actions", createButton("producers"), createButton("consumers"));
  }

  private updateTraceButtons(): void {
    for (const button of this.element.querySelectorAll<HTMLElement>("[data-direction]")) {
      button.ariaPressed = String(button.dataset.direction === this.viewport.state.direction);
    }
  }

  private renderInput(tensor: Tensor, parameter?: string): HTMLElement {
    const row = this.renderTensor(tensor, parameter);
    if (tensor.producer)
      row.append(h("div.ortlab-muted", "from ", this.renderLink(tensor.producer)));
    if (tensor.value) row.append(h("code", `= ${tensor.value}`));
    if (tensor.value !== null && this.channel.isLive) {
      const { index } = tensor;
      const onclick = () =>
        button.replaceWith(this.renderAsync("get_weight_details", { index }, renderWeight));
      const button = h("button.ortlab-graph-link", { onclick }, "Statistics and values");
      row.append(button);
    }
    return row;
  }

  private renderOutput(tensor: Tensor): HTMLElement {
    const row = this.renderTensor(tensor);
    const consumers = renderList(tensor.consumers, (consumer) => this.renderLink(consumer), 12);
    if (tensor.consumers.length)
      row.append(h("div.ortlab-muted.ortlab-graph-consumers", "to", ...consumers));
    return row;
  }

  private renderTensor(tensor: Tensor, parameter?: string): HTMLElement {
    const name = h("div", parameter && h("b", `${parameter} `), tensor.name);
    return h("div.ortlab-graph-tensor", name, h("code", formatType(tensor.type)));
  }

  private renderLink(item: Item, text = item.op?.type ?? item.name): HTMLElement {
    const onclick = () => {
      this.viewport.goToItem(item);
      this.viewport.canvas.focus({ preventScroll: true });
    };
    return h("button.ortlab-graph-link", { title: item.name, onclick }, truncateText(text, 80));
  }

  private renderRegionButton(): HTMLElement {
    const getParameters = () => ({ names: this.viewport.state.selectedNames });
    const showRegion = () =>
      button.replaceWith(this.renderAsync("format_region", getParameters(), renderCopyableText));
    const button = h("button", { onclick: showRegion }, "Show as a Region");
    const extractButton = this.renderCellButton("Make an op", "generate_op_cell", getParameters);
    return h("section", button, " ", extractButton);
  }

  private renderCellButton(
    label: string,
    method: string,
    getParameters: () => object,
  ): HTMLElement {
    const dispatchCell = (source: string) => deliverCell(container, source);
    const onclick = () =>
      setChildren(container, this.renderAsync(method, getParameters(), dispatchCell));
    const container: HTMLElement = h("span", h("button", { onclick }, label));
    return container;
  }

  private renderKernelButton({ type }: Op): HTMLElement {
    const getParameters = () => ({ op_type: type });
    return h("p", this.renderCellButton("Edit the kernel", "generate_kernel_cell", getParameters));
  }

  /** Returns a placeholder whose content is replaced when Python replies. */
  private renderAsync<T>(method: string, parameters: object, render: (reply: T) => Child[]) {
    const element = h("div", h("span.ortlab-graph-waiting", "Waiting for the kernel…"));
    this.channel.request<T>(method, parameters).then(
      (reply) => setChildren(element, ...render(reply)),
      (error: Error) => setChildren(element, renderFailure(error.message)),
    );
    return element;
  }
}

function renderAttributes({ attributes = [], notes = [] }: NodeDetails): Child[] {
  return [
    renderSection("Attributes", renderTable(attributes.map(([k, text]) => [k, h("code", text)]))),
    notes.length > 0 && renderDisclosure("Notes in the model", false, renderTable(notes)),
  ];
}

function renderDocumentation({ doc, entries = {}, signature, kernels = [] }: OpDetails): Child[] {
  const sources = kernels.map(({ name, language, source, isCurrent }) => {
    const title = `${name} (${language}${isCurrent ? ", current" : ""})`;
    return renderDisclosure(title, isCurrent, h("pre", source));
  });
  const descriptions = Object.entries(entries).map(([name, html]) =>
    renderDocumentationHtml(html, name),
  );
  return [
    renderSection("Signature", signature && h("pre.ortlab-graph-wrapped", signature)),
    renderSection("Kernels", ...sources),
    renderSection("Documentation", doc && renderDocumentationHtml(doc), ...descriptions),
  ];
}

function renderWeight({ statistics, histogram, values }: WeightDetails): Child[] {
  const maxCount = Math.max(...histogram);
  const bars = histogram.map((count) =>
    h("i", { style: `height:${count && Math.max(4, (100 * count) / maxCount)}%` }),
  );
  return [
    h("div", statistics.join(", ")),
    bars.length > 1 && h("div.ortlab-graph-histogram", ...bars),
    h("pre", values),
  ];
}
