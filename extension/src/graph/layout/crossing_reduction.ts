/** Crossing reduction: orders each row by barycenter sweeps and adjacent swaps. */
import { sumBy } from "../../base/util";
import { getLowerPosition, getUpperPosition, type Link, type Vertex } from "./vertices";

const MAX_SWEEPS = 8;
/** Counting and swapping are quadratic in a row's links, so larger rows skip both. */
const MAX_ROW_SIZE = 150;

export function* reduceCrossings(rows: Vertex[][]): Generator<void> {
  rows.forEach(assignPositions);
  let best = rows.map((row) => [...row]);
  let minCrossings = Infinity;
  for (let sweep = 0; sweep < MAX_SWEEPS && minCrossings > 0; sweep++) {
    yield;
    const isDown = sweep % 2 === 0;
    for (let step = 1; step < rows.length; step++) {
      const index = isDown ? step : rows.length - 1 - step;
      sortByBarycenter(rows[index], isDown);
    }
    rows.forEach(transposeAdjacent);
    const count = sumBy(rows, countCrossings);
    if (count < minCrossings || (count === minCrossings && sweep < 3)) {
      minCrossings = count;
      best = rows.map((row) => [...row]);
    }
  }
  best.forEach((row, index) => assignPositions((rows[index] = row)));
}

function assignPositions(row: Vertex[]): void {
  row.forEach((vertex, position) => (vertex.position = position));
}

/** A vertex with no link to the fixed row keeps its position. */
function sortByBarycenter(row: Vertex[], isDown: boolean): void {
  const linked = [];
  for (const vertex of row) {
    const positions = isDown
      ? vertex.above.map(getUpperPosition)
      : vertex.below.map(getLowerPosition);
    if (positions.length)
      linked.push({ vertex, barycenter: positions.reduce((a, b) => a + b) / positions.length });
  }
  const positions = linked.map(({ vertex }) => vertex.position);
  linked
    .sort((a, b) => a.barycenter - b.barycenter)
    .forEach(({ vertex }, i) => (row[positions[i]] = vertex));
  assignPositions(row);
}

function transposeAdjacent(row: Vertex[]): void {
  if (row.length > MAX_ROW_SIZE) return;
  for (let pass = 0, hasChanged = true; hasChanged && pass < 4; pass++) {
    hasChanged = false;
    for (let i = 1; i < row.length; i++) {
      const [a, b] = [row[i - 1], row[i]];
      if (
        getSwapGain(a.above, b.above, getUpperPosition) +
          getSwapGain(a.below, b.below, getLowerPosition) >
        0
      ) {
        [row[i - 1], row[i], a.position, b.position] = [b, a, i, i - 1];
        hasChanged = true;
      }
    }
  }
}

/** The number of crossings that swapping two adjacent vertices would remove. */
function getSwapGain(left: Link[], right: Link[], getPosition: (link: Link) => number): number {
  let count = 0;
  for (const a of left) for (const b of right) count += Math.sign(getPosition(a) - getPosition(b));
  return count;
}

function countCrossings(row: Vertex[]): number {
  const links = row.flatMap((vertex) => vertex.below);
  if (links.length > MAX_ROW_SIZE) return links.length;
  const uppers = links.map(getUpperPosition);
  const lowers = links.map(getLowerPosition);
  let count = 0;
  for (let i = 0; i < links.length; i++) {
    for (let j = 0; j < i; j++) if ((uppers[i] - uppers[j]) * (lowers[i] - lowers[j]) < 0) count++;
  }
  return count;
}
