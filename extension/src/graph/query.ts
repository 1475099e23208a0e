/** The search language. Every term of a query must match. */
import { runTimeSliced } from "../base/scheduler";
import { filterDefined, type Item, type Type } from "./graph";
import { compilePattern, matchInWorker } from "./regex_worker";

type Predicate = (item: Item) => boolean;

export const QUERY_HELP = "name, op:Conv, re:q|k, [*,384]";

/** Throws a `SearchError` if a regular expression is invalid or times out. */
export async function findItems(items: Item[], query: string, signal: AbortSignal) {
  const terms: string[] = query.match(/re:.*|(?:shape:)?\[[^\]]*\]|\S+/g) ?? [];
  const pattern = terms.at(-1)?.startsWith("re:") && compilePattern(terms.pop()!.slice(3));
  const predicates = terms.map(parseTerm);
  const candidates: Item[] = [];
  const names: string[] = [];
  function* filterItems() {
    for (const item of items) {
      yield;
      if (!predicates.every((predicate) => predicate(item))) continue;
      candidates.push(item);
      if (pattern) names.push(JSON.stringify(getSearchNames(item)));
    }
  }
  await runTimeSliced(filterItems(), signal);
  if (!pattern || signal.aborted) return candidates;
  const matches = await matchInWorker(pattern, names, signal);
  return candidates.filter((_, index) => matches[index]);
}

function parseTerm(term: string): Predicate {
  const lower = term.toLowerCase();
  if (lower.startsWith("op:")) return (item) => item.op?.type.toLowerCase() === lower.slice(3);
  if (/^(shape:|\[)/.test(lower)) return parseShape(lower.replace(/^shape:|[[\]\s]/g, ""));
  const matchesName: Predicate = (item) =>
    getSearchNames(item).some((name) => name.toLowerCase().includes(lower));
  if (!/^[\d*?]+([x×,][\d*?]+)+$/.test(lower)) return matchesName;
  const hasShape = parseShape(lower);
  return (item) => hasShape(item) || matchesName(item);
}

/** The tensors that a box displays: its outputs and its constant inputs. */
function getOwnTensors({ kind, inputs, outputs }: Item) {
  const constants = inputs.filter((tensor) => tensor?.value !== null || kind === "output");
  return filterDefined([...outputs, ...constants]);
}

function getSearchNames(item: Item): string[] {
  if (item.kind === "chunk" || item.kind === "stack") return [];
  return [item.name, item.op?.type ?? "", ...getOwnTensors(item).map((tensor) => tensor.name)];
}

/** `*` matches any dimension, `?` a symbolic one, and a leading `...` any number of them. */
function parseShape(text: string): Predicate {
  const expectedDims = text.split(/[,×]|(?<=[\d*?])x(?=[\d*?])/).filter(Boolean);
  const hasEllipsis = expectedDims[0] === "...";
  if (hasEllipsis) expectedDims.shift();
  const matchesShape = ([, dims]: Type) =>
    dims !== null &&
    (hasEllipsis ? dims.length >= expectedDims.length : dims.length === expectedDims.length) &&
    expectedDims.every((expected, index) => {
      const dim = dims[dims.length - expectedDims.length + index];
      if (expected === "*" || (expected === "?" && typeof dim === "string")) return true;
      return expected === String(dim).toLowerCase();
    });
  return (item) => getOwnTensors(item).some((tensor) => matchesShape(tensor.type));
}
