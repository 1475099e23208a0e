/** The text and size of a collapsed box. */
import type { Category } from "../base/op_colors";
import { sumBy } from "../base/util";
import { formatCount, formatDuration, formatInteger } from "../components/number_format";
import type { EdgeVisibility } from "./edge_visibility";
import { countElements, filterDefined } from "./graph";
import type { Graph, Item, Op, Tensor } from "./graph";
import { isSolid } from "./palette";
import { type ProviderNodes, sumSeconds } from "./placement";
import * as texts from "./text";

export const HEADER_HEIGHT = 22;
export const ROW_HEIGHT = 14;
export const PADDING = 8;
export const TOGGLE_WIDTH = 20;
export const BAR_HEIGHT = 4;
export const FOOTER_HEIGHT = 15;

const MAX_ROWS = 6;
const OPERATORS: Record<string, string> = { Add: "+", Sub: "−", Mul: "×", Div: "÷", Pow: "^" };

export interface Row {
  key?: string;
  text: string;
  tone?: "error" | "custom" | "copy";
  /** The shared tensor that the row represents. */
  stub?: Tensor;
}

export interface NodeLabel {
  title: string;
  subtitle: string;
  rows: Row[];
  /** For a group, the fraction of its nodes in each category. */
  categoryShares: [Category, number][];
  /** The execution providers of its nodes. `width` is the minimum that fits `text`. */
  footer: (ProviderNodes & { text: string; width: number })[];
  width: number;
  height: number;
}

/** `ops` is sorted by descending count. */
export function countNodes(graph: Graph, items: Item[]) {
  const counts = new Map<Op, number>();
  const weights = new Set<Tensor>();
  let nodes = 0;
  for (const item of graph.getSubtrees(items)) {
    if (!item.op) continue;
    nodes++;
    counts.set(item.op, (counts.get(item.op) ?? 0) + 1);
    for (const tensor of item.inputs) if (tensor?.value === "") weights.add(tensor);
  }
  const parameters = sumBy([...weights], (tensor) => countElements(tensor.type));
  return { nodes, parameters, ops: [...counts].sort((a, b) => b[1] - a[1]) };
}

export const getPortType = (port: Item) => (port.outputs[0] ?? port.inputs[0])!.type;

export const getTitle = (item: Item) => texts.truncateText(item.op?.type ?? item.name, 44);

export const getSubtitle = (item: Item) =>
  item.repeats > 1 ? `×${formatInteger(item.repeats)}` : texts.truncateText(item.caption, 28);

export function createNodeLabel(item: Item, visibility: EdgeVisibility): NodeLabel {
  const [title, subtitle] = [getTitle(item), getSubtitle(item)];
  const label: NodeLabel = {
    title,
    subtitle,
    rows: [],
    categoryShares: [],
    footer: [],
    width: 0,
    height: 0,
  };
  if (item.op) describeNode(label, item, visibility);
  else if (item.children.length) describeGroup(label, item, visibility);
  else describePort(label, item, visibility);

  const { stubs } = visibility.getBoundary(item);
  const stubRows = stubs.map((stub) => ({ text: texts.formatShortName(stub), stub }));
  label.rows.push(...truncateRows(3, stubRows));
  for (const stub of filterDefined(item.children.length ? [] : item.outputs)) {
    if (!visibility.isShared(stub)) continue;
    const text = `${texts.formatShortName(stub)} → ${formatCount(stub.consumers.length, "reader")}`;
    label.rows.push({ text, stub });
  }
  describePlacement(label, item, visibility);

  const header =
    texts.measureText(label.title, texts.TITLE_FONT) +
    (label.subtitle ? PADDING + texts.measureText(label.subtitle, texts.BODY_FONT) : 0) +
    (item.children.length ? TOGGLE_WIDTH : 0);
  const rows = label.rows.map(
    (row) => getIndent(row) + texts.measureText(row.text, texts.SMALL_FONT),
  );
  const footer = sumBy(label.footer, ({ width }) => width);
  label.width = Math.ceil(Math.max(Math.max(8, header, ...rows) + 2 * PADDING, footer));
  label.height =
    HEADER_HEIGHT +
    (rows.length ? rows.length * ROW_HEIGHT + 4 : 0) +
    (footer ? FOOTER_HEIGHT : label.categoryShares.length ? BAR_HEIGHT + 3 : 0);
  return label;
}

export const getIndent = (row: Row) =>
  row.stub ? 12 : row.key ? texts.measureText(row.key, texts.SMALL_FONT) + 6 : 0;

function truncateRows(maxRows: number, rows: Row[]): Row[] {
  if (rows.length <= maxRows) return rows;
  return [...rows.slice(0, maxRows - 1), { text: `and ${rows.length - maxRows + 1} more` }];
}

/** The text for an input without an edge: a constant, or the output of a hidden shape op. */
function formatOperand(tensor: Tensor | undefined, visibility: EdgeVisibility): string | undefined {
  if (!tensor) return undefined;
  if (tensor.value !== null)
    return texts.truncateText(tensor.value, 32) || texts.formatShortType(tensor.type);
  return tensor.producer && !visibility.isVisible(tensor.producer) ? "from shapes" : undefined;
}

function describeNode(label: NodeLabel, item: Item, visibility: EdgeVisibility): void {
  const op = item.op!;
  const operands = item.inputs.map((tensor) => formatOperand(tensor, visibility));
  const isFormula =
    op.status === "builtin" &&
    Object.hasOwn(OPERATORS, op.type) &&
    operands.length === 2 &&
    filterDefined(operands).length === 1 &&
    item.inputs.some((tensor) => tensor?.value && countElements(tensor.type) === 1);
  if (isFormula) {
    const formula = operands.map((text) => text ?? "x").join(` ${OPERATORS[op.type]} `);
    label.subtitle = [formula, label.subtitle].filter(Boolean).join("   ");
  } else {
    const rows = operands.map((text, index) => {
      const key = op.parameters[index] ?? `input ${index}`;
      return text === undefined || (key === "steps" && text === "[1]") ? undefined : { key, text };
    });
    label.rows = truncateRows(MAX_ROWS, filterDefined(rows));
  }
  if (item.note) label.rows.push({ text: texts.truncateText(item.note, 48) });
  if (item.children.length) {
    label.rows.push({ text: op.status === "function" ? "local function" : "holds a subgraph" });
  }
  if (op.status === "custom") {
    const text = op.domain === "ortlab" ? "ortlab op" : `ortlab op · ${op.domain}`;
    label.rows.push({ text: texts.truncateText(text, 40), tone: "custom" });
  }
  if (op.status === "unimplemented") label.rows.push({ text: "not implemented", tone: "error" });
}

/** For example "12 nodes · 1.2M weights · note". */
export function formatGroupSize(nodes: number, parameters: number, note?: string): string {
  const weights = parameters && `${texts.formatCompact(parameters)} weights`;
  return [formatCount(nodes, "node"), weights, note].filter(Boolean).join(" · ");
}

function describeGroup(label: NodeLabel, item: Item, visibility: EdgeVisibility): void {
  const { nodes, parameters, ops } = countNodes(visibility.graph, [item]);
  if (!nodes) {
    const leaves = visibility.graph.getSubtree(item).filter((inner) => !inner.children.length);
    const types = new Set(leaves.map((leaf) => texts.formatShortType(getPortType(leaf))));
    const text = types.size === 1 ? [...types][0] : formatCount(leaves.length, "tensor");
    label.rows.push({ text });
    return;
  }
  label.rows.push({ text: formatGroupSize(nodes, parameters, texts.truncateText(item.note, 36)) });

  const getPriority = ([op]: [Op, number]) =>
    op.category === "linear" ? 2 : Number(isSolid(op.category));
  const mainOps = ops.toSorted((a, b) => getPriority(b) - getPriority(a)).slice(0, 3);
  const names = mainOps.map(([op, count]) => {
    return `${count > 1 ? `${texts.formatCompact(count)} ` : ""}${texts.truncateText(op.type.replace("Normalization", "Norm"), 20)}`;
  });
  label.rows.push({ text: names.join(", ") + (ops.length > 3 ? ", …" : "") });

  for (const [status, prefix, tone] of [
    ["custom", "ortlab", "custom"],
    ["unimplemented", "not implemented", "error"],
  ] as const) {
    const types = ops.filter(([op]) => op.status === status).map(([op]) => op.type);
    if (types.length)
      label.rows.push({ text: texts.truncateText(`${prefix}: ${types.join(", ")}`, 48), tone });
  }

  const counts = new Map<Category, number>();
  const visibleNodes = visibility.getVisibleItems([item]).filter(({ op }) => op);
  for (const { op } of visibleNodes)
    counts.set(op!.category, (counts.get(op!.category) ?? 0) + 1 / visibleNodes.length);
  label.categoryShares = [...counts].sort(
    (a, b) => Number(isSolid(b[0])) - Number(isSolid(a[0])) || a[0].localeCompare(b[0]),
  );
}

function describePlacement(label: NodeLabel, item: Item, visibility: EdgeVisibility): void {
  const { placement } = visibility;
  if (!placement) return;
  const nodes = visibility.getVisibleItems([item]);
  const copies = nodes.flatMap((node) => placement.copies.get(node) ?? []);
  if (copies.length) {
    const count = `${formatInteger(copies.length)} copies`;
    const text = copies.length > 1 ? count : `copy to ${copies[0].direction[1]}`;
    label.rows.push({ text: `${text} · ${formatDuration(sumSeconds(copies))}`, tone: "copy" });
  }
  label.footer = placement.groupByProvider(nodes).map((provider) => {
    const count = item.children.length ? ` ${texts.formatCompact(provider.nodes.length)}` : "";
    const text = provider.name + count;
    return { ...provider, text, width: texts.measureText(text, texts.SMALL_FONT) + 2 * PADDING };
  });
  if (label.footer.length) label.categoryShares = [];
}

function describePort(label: NodeLabel, item: Item, visibility: EdgeVisibility): void {
  if (item.kind === "missing") label.rows.push({ text: "nothing produces this", tone: "error" });
  const text = formatOperand(item.inputs[0], visibility);
  if (text) label.rows.push({ text });
}
