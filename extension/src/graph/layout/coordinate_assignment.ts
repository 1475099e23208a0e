/**
 * Assigns each vertex its x. The heaviest links are made vertical, which joins vertices into rigid
 * columns; each column then moves toward the weighted median of its neighbors.
 */
import { clamp, sumBy } from "../../base/util";
import type { Link, Vertex } from "./vertices";

const PASS_COUNT = 12;

interface Column {
  x: number;
  /** The minimum distance to each adjacent column. */
  before: [Column, number][];
  after: [Column, number][];
  /** The distance from another column at which a link to it would be vertical, and its weight. */
  attractions: [Column, number, number][];
}

export function* assignCoordinates(rows: Vertex[][]): Generator<void> {
  const columnByVertex = new Map<Vertex, Column>();
  const columns: Column[] = [];
  // Until the end, a vertex's x is its distance from its column's.
  for (const row of rows) {
    yield;
    for (const link of selectVerticalLinks(row)) {
      columnByVertex.set(link.lower, columnByVertex.get(link.upper)!);
      link.lower.x = link.upper.x + link.upperOffset - link.lowerOffset;
    }
    for (const vertex of row.filter((candidate) => !columnByVertex.has(candidate))) {
      columns.push({ x: 0, before: [], after: [], attractions: [] });
      columnByVertex.set(vertex, columns.at(-1)!);
    }
    row.forEach((vertex, index) => {
      const column = columnByVertex.get(vertex)!;
      if (index) {
        const left = row[index - 1];
        const distance = left.x + left.right + vertex.left - vertex.x;
        column.before.push([columnByVertex.get(left)!, distance]);
        columnByVertex.get(left)!.after.push([column, distance]);
      }
      for (const { upper, upperOffset, lowerOffset, weight } of vertex.above) {
        const other = columnByVertex.get(upper)!;
        if (other === column) continue;
        const distance = upper.x + upperOffset - vertex.x - lowerOffset;
        column.attractions.push([other, distance, weight]);
        other.attractions.push([column, -distance, weight]);
      }
    });
  }

  const ordered = sortColumns(columns);
  for (const column of ordered) column.x = Math.max(0, getMinX(column));
  for (let pass = 0; pass < PASS_COUNT; pass++) {
    yield;
    for (const column of ordered.reverse()) {
      column.x = clamp(getPreferredX(column), getMinX(column), getMaxX(column));
    }
  }
  for (const [vertex, column] of columnByVertex) vertex.x += column.x;
}

/** The links into a row that become vertical: at most one a vertex, and none crossing another. */
function selectVerticalLinks(row: Vertex[]): Link[] {
  const getCenterDistance = (link: Link) =>
    getMedianDistance(link, link.upper.below, "lower") +
    getMedianDistance(link, link.lower.above, "upper");
  const candidates = row
    .flatMap((vertex) => vertex.above)
    .map((link) => ({ link, priority: link.weight - getCenterDistance(link) / 1e4 }))
    .sort((a, b) => b.priority - a.priority);
  const selected: Link[] = [];
  for (const { link } of candidates) {
    const isDisjoint = (other: Link) =>
      (link.upper.position - other.upper.position) * (link.lower.position - other.lower.position) >
      0;
    if (selected.every(isDisjoint)) selected.push(link);
  }
  return selected;
}

/** The distance of `link` from the median of `siblings`, in positions. */
function getMedianDistance(link: Link, siblings: Link[], end: "upper" | "lower"): number {
  return Math.abs(sumBy(siblings, (other) => Math.sign(other[end].position - link[end].position)));
}

function sortColumns(columns: Column[]): Column[] {
  const inDegrees = new Map(columns.map((column) => [column, column.before.length]));
  const ordered = columns.filter((column) => !column.before.length);
  for (const column of ordered) {
    for (const [next] of column.after) {
      inDegrees.set(next, inDegrees.get(next)! - 1);
      if (!inDegrees.get(next)) ordered.push(next);
    }
  }
  return ordered;
}

const getMinX = (column: Column) =>
  column.before.reduce((x, [other, distance]) => Math.max(x, other.x + distance), -Infinity);

const getMaxX = (column: Column) =>
  column.after.reduce((x, [other, distance]) => Math.min(x, other.x - distance), Infinity);

/** The weighted median of the x values at which each of the column's links is vertical. */
function getPreferredX(column: Column): number {
  const targets = column.attractions
    .map(([other, distance, weight]) => [other.x + distance, weight])
    .sort((a, b) => a[0] - b[0]);
  let remainingWeight = sumBy(targets, ([, weight]) => weight) / 2;
  for (const [index, [x, weight]] of targets.entries()) {
    remainingWeight -= weight;
    if (remainingWeight <= 0) return remainingWeight < 0 ? x : (x + targets[index + 1][0]) / 2;
  }
  return column.x;
}
