/** The details of one profiled node. */
import { h } from "../base/dom";
import * as numbers from "../components/number_format";
import type { NodeTime } from "./types";

const MAX_SOURCES = 12;

/** Lists `names` without their common scope prefix. */
function abbreviateNames(names: string[]): string {
  let scope = names[0].slice(0, names[0].lastIndexOf("/") + 1);
  while (!names.every((name) => name.startsWith(scope))) scope = scope.replace(/[^/]*\/$/, "");
  const suffixes = names.slice(0, MAX_SOURCES).map((name) => name.slice(scope.length));
  const omittedCount = names.length - suffixes.length;
  const more = omittedCount ? ` and ${omittedCount} more` : "";
  return suffixes.join(", ") + more + (scope.length > 1 ? ` in ${scope}` : "");
}

/** Renders the backtick-quoted parts of `hint` as code. */
export const renderInlineCode = (hint: string) =>
  hint.split("`").map((part, i) => (i % 2 ? h("code", part) : part));

function formatQuantity(count: number, unit: string): string {
  const power = Math.min(4, Math.floor(Math.log10(count || 1) / 3));
  return `${numbers.formatNumber(count / 1000 ** power)} ${["", "k", "M", "G", "T"][power]}${unit}`;
}

function describeCost(node: NodeTime): string {
  const describeTotal = (unit: string, count?: number | null, rate?: number | null) =>
    typeof count === "number" &&
    formatQuantity(count, unit) + (rate ? ` at ${numbers.formatNumber(rate)} G${unit}/s` : "");
  const flops = describeTotal("FLOP", node.flops, node.gflops_per_second);
  const bytes = describeTotal("B", node.bytes, node.gigabytes_per_second);
  return [flops, bytes].filter(Boolean).join(", ");
}

function describeLimit({ limit_seconds, bound, headroom_seconds, cost_note }: NodeTime) {
  if (typeof limit_seconds !== "number") return cost_note;
  const [limit, headroom] = [limit_seconds, headroom_seconds!].map((s) =>
    numbers.formatDuration(s),
  );
  return `${limit}, ${bound}-bound; ${headroom_seconds ? headroom : "nothing"} could be saved`;
}

export function renderNodeDetails(node: NodeTime, slowestBatch: string | undefined): HTMLElement {
  const { name, sources, batches } = node;
  const rows = {
    Node: `${name} (${[node.op_type, node.provider].filter(Boolean).join(", ")})`,
    Copies: node.copy && `${node.copy.tensor} to ${node.copy.target}`,
    From: sources.length > 0 && sources.join() !== name && abbreviateNames(sources),
    Inside: node.parent,
    Inputs: node.input_shapes?.join("  "),
    Outputs: node.output_shapes?.join("  "),
    Cost: describeCost(node),
    Limit: describeLimit(node),
    Balance:
      batches &&
      `${numbers.formatCount(batches, "batch", "batches")}, threads ${numbers.formatPercent(node.thread_use!)} busy, ` +
        `imbalance ${numbers.formatNumber(node.imbalance!)}×, ${numbers.formatDuration(node.outside_seconds!, 2)} outside batches`,
    "Longest batch": slowestBatch,
    Hint: node.hint,
  };
  const cells = Object.entries(rows).flatMap(([term, text]) => {
    if (!text) return [];
    const content = term === "Hint" ? renderInlineCode(text) : [text];
    return [h("dt.ortlab-muted", term), h("dd", ...content)];
  });
  return h("dl", ...cells);
}
