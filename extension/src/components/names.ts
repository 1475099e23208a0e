/** Shortening the names in a list, such that the parts in which they differ remain. */
import { h } from "../base/dom";
import "./components.css";

const MAX_UNABBREVIATED_LENGTH = 20;
/** Exporters name a tensor `/scope/Op_output_0`. */
const OUTPUT_SUFFIX = /^_output_\d+$/;

const splitName = (name: string) => name.split(/(?<=[^/]\/)|(?=_output_\d+$)/);

function countValues(values: string[]): Map<string, number> {
  const counts = new Map<string, number>();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

/**
 * The short form of each name. It keeps the base name, and each segment that alone distinguishes
 * two of `names`. An ambiguous short form also keeps the innermost scope, or else the whole name.
 */
export function abbreviateNames(names: string[]): Map<string, string> {
  const unique = [...new Set(names)];
  const getPattern = (segments: string[], i: number) => segments.with(i, "\0").join("");
  const patternCounts = countValues(
    unique.map(splitName).flatMap((segments) => segments.map((_, i) => getPattern(segments, i))),
  );
  const abbreviate = (name: string, scopeCount: number) => {
    if (name.length <= MAX_UNABBREVIATED_LENGTH) return name;
    const segments = splitName(name);
    const baseIndex = segments.findLastIndex((text) => !OUTPUT_SUFFIX.test(text));
    const isKept = (i: number) =>
      (i <= baseIndex && i >= baseIndex - scopeCount) ||
      patternCounts.get(getPattern(segments, i))! > 1;
    return segments
      .map((text, i) => (isKept(i) ? text : "…"))
      .join("")
      .replace(/…+/g, "…");
  };
  let labels = unique.map((name) => abbreviate(name, 0));
  for (const lengthen of [(name: string) => abbreviate(name, 1), (name: string) => name]) {
    const counts = countValues(labels);
    labels = labels.map((label, i) => (counts.get(label)! > 1 ? lengthen(unique[i]) : label));
  }
  return new Map(unique.map((name, i) => [name, labels[i]]));
}

/** Shows `name` if it fits its box, and otherwise `shortName`. */
export const renderName = (name: string, shortName: string) =>
  h("span.ortlab-name", { "data-short": shortName }, h("span", name));
