/** The rows and columns of the table of times. */
import { h } from "../base/dom";
import { sumBy } from "../base/util";
import { formatDuration, formatPercent } from "../components/number_format";
import { type Column, createBar } from "../components/table";
import { createProviderTag, getProviderGroup } from "./colors";
import type { InitialState, NodeTime } from "./types";

export const GROUPINGS = { node: "Node", op: "Op type", scope: "Scope", provider: "Provider" };
export type Grouping = keyof typeof GROUPINGS;

export interface Row {
  label: string;
  /** Indices into the list of nodes. */
  members: number[];
  first: NodeTime;
  seconds: number | null;
  before: number | null;
  calls: number;
}

/** Every scope that contains a node: "/a/b/Add" is in "/a" and in "/a/b". */
function getScopes({ name, sources, copy }: NodeTime): string[] {
  const parts = (copy?.tensor ?? sources.at(-1) ?? name).split("/").slice(0, -1);
  const scopes = parts.map((_, i) => parts.slice(0, i + 1).join("/")).filter(Boolean);
  return scopes.length ? scopes : ["(no scope)"];
}

const GROUP_LABELS: Record<Grouping, (node: NodeTime) => string[]> = {
  node: ({ name, copy }) => [copy ? `${copy.tensor} → ${copy.target}` : name],
  op: (node) => [node.op_type],
  scope: getScopes,
  provider: (node) => [getProviderGroup(node) || "(gone)"],
};

export function matchesFilter(node: NodeTime, filter: string): boolean {
  const searchTexts = [node.name, node.op_type, node.copy?.tensor ?? "", ...node.sources];
  return searchTexts.some((text) => text.toLowerCase().includes(filter.toLowerCase()));
}

export function groupRows(nodes: NodeTime[], grouping: Grouping, filter: string): Row[] {
  const rows = new Map<string | number, Row>();
  const addNullable = (a: number | null, b?: number | null) =>
    typeof b === "number" ? (a ?? 0) + b : a;
  nodes.forEach((node, i) => {
    if (!matchesFilter(node, filter)) return;
    for (const label of GROUP_LABELS[grouping](node)) {
      const key = grouping === "node" ? i : label;
      const empty = { label, members: [], first: node, seconds: null, before: null, calls: 0 };
      const row: Row = rows.get(key) ?? empty;
      rows.set(key, row);
      row.members.push(i);
      row.seconds = addNullable(row.seconds, node.seconds);
      row.before = addNullable(row.before, node.before);
      row.calls += node.calls ?? 0;
    }
  });
  return [...rows.values()];
}

export function renderChange(after: number, before: number): HTMLElement {
  const [sign, kind] = after > before ? ["+", "slower"] : ["−", "faster"];
  const text = after === before ? "" : sign + formatDuration(Math.abs(after - before));
  return h(`span.ortlab-${kind}`, text);
}

export function createColumns(
  { nodes, providers }: InitialState,
  grouping: Grouping,
  getColor: (opType: string) => string,
): Column<Row>[] {
  const total = sumBy(nodes, ({ seconds }) => seconds ?? 0) || 1;
  const isPerNode = grouping === "node";
  const hasBaseline = nodes.some(({ before }) => before !== undefined);
  const hasBatches = isPerNode && nodes.some(({ batches }) => batches);
  const hasColor = isPerNode || grouping === "op";
  const createColumn = (
    title: string,
    help: string,
    getValue: (row: Row) => number | null | undefined,
    format: (value: number) => string = formatDuration,
  ): Column<Row> => {
    const value = (row: Row) => getValue(row) ?? null;
    return { title, help, value, cell: (row) => format(value(row)!) };
  };
  const columns: (Column<Row> | false)[] = [
    { title: GROUPINGS[grouping], value: (row) => row.label },
    isPerNode
      ? { title: "Op type", value: (row) => row.first.op_type }
      : { title: "Nodes", value: (row) => row.members.length },
    isPerNode &&
      providers.length > 0 && {
        title: "Provider",
        value: ({ first }) => getProviderGroup(first) || null,
        cell: ({ first }) =>
          createProviderTag(getProviderGroup(first), providers, first.copy && "copy"),
      },
    hasBaseline && createColumn("Before", "In the earlier profile", (row) => row.before),
    createColumn("Time", "Median over runs, less the nodes in its bodies", (row) => row.seconds),
    hasBaseline && {
      title: "Change",
      value: (row) => Math.abs((row.seconds ?? 0) - (row.before ?? 0)),
      cell: (row) => renderChange(row.seconds ?? 0, row.before ?? 0),
    },
    isPerNode && createColumn("Spread", "Interquartile range", (row) => row.first.spread),
    {
      title: "Share",
      value: (row) => row.seconds,
      cell: ({ seconds, first }) => [
        formatPercent(seconds! / total),
        createBar(seconds! / total, hasColor ? getColor(first.op_type) : undefined),
      ],
    },
    createColumn("Calls", "In one run", (row) => row.calls || null, String),
    hasBatches && createColumn("Batches", "In one call", (row) => row.first.batches, String),
    hasBatches &&
      createColumn(
        "Threads busy",
        "Their time in its batches",
        (row) => row.first.thread_use,
        formatPercent,
      ),
  ];
  return columns.filter((column) => column !== false);
}
