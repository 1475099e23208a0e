/**
 * A top-to-bottom layered (Sugiyama) layout of one level. It is not a library's because an
 * expanded scope is a box with fixed ports, which lets each scope be laid out independently, and
 * because a level is small enough to need neither a worker nor WebAssembly. It yields wherever a
 * caller may pause it.
 */
import { assignCoordinates } from "./coordinate_assignment";
import { reduceCrossings } from "./crossing_reduction";
import type { Link, Vertex } from "./vertices";

const ROW_GAP = 30;
const LABEL_HEIGHT = 16;
const BOX_GAP = 20;
const BEND_GAP = 12;
/** A box that could be this many rows lower without increasing the height is moved down. */
const MIN_SLACK = 4;

export interface Shape {
  width: number;
  height: number;
  /** The extent of its labels to the right of its center. */
  labelExtent: number;
  /** A port of the level, pinned to its top or bottom row. */
  pin?: "top" | "bottom";
  /** Set by the layout: its top left corner. */
  x: number;
  y: number;
}

/** An edge's endpoint, as an offset from the shape's center. Without one it is unconstrained. */
export interface Endpoint {
  shape: number;
  offset?: number;
}

/** Edges from one endpoint. They share a trunk. */
export interface Net {
  from: Endpoint;
  to: Endpoint[];
}

export interface Layout {
  width: number;
  height: number;
  /** For each net and each of its targets: x, y, x, y... */
  routes: number[][][];
}

/** An edge to a shape that is not later in `shapes` closes a cycle, and is left as two points. */
export function* computeLayeredLayout(shapes: Shape[], nets: Net[]): Generator<void, Layout> {
  const { ranks, isCritical } = assignRanks(shapes, nets);
  const rows: Vertex[][] = Array.from({ length: Math.max(0, ...ranks) + 1 }, () => []);
  const addVertex = (row: number, left: number, right: number, isBend: boolean) => {
    rows[row].push({ left, right, isBend, above: [], below: [], position: 0, x: 0 });
    return rows[row].at(-1)!;
  };
  const vertices = shapes.map(({ width, labelExtent, pin }, index) => {
    const margin = (pin ? BEND_GAP : BOX_GAP) / 2;
    const right = Math.max(width / 2, labelExtent) + margin;
    return addVertex(ranks[index], width / 2 + margin, right, Boolean(pin));
  });

  const paths = nets.map(({ from, to }) => {
    const trunk: Link[] = [];
    const addLink = (row: number, lower: Vertex, lowerOffset: number, isCriticalLink: boolean) => {
      const step = row - ranks[from.shape] - 1;
      const upper = step ? trunk[step - 1].lower : vertices[from.shape];
      const bendCount = Number(upper.isBend) + Number(lower.isBend);
      const weight = (isCriticalLink ? [4, 4, 8] : [2, 1, 8])[bendCount];
      const upperOffset = step ? 0 : (from.offset ?? 0);
      const link = { upper, lower, upperOffset, lowerOffset, weight };
      upper.below.push(link);
      lower.above.push(link);
      return link;
    };
    return to.map(({ shape, offset }) => {
      if (shape <= from.shape) return [];
      const length = ranks[shape] - ranks[from.shape] - 1;
      while (trunk.length < length) {
        const row = ranks[from.shape] + trunk.length + 1;
        trunk.push(addLink(row, addVertex(row, BEND_GAP / 2, BEND_GAP / 2, true), 0, false));
      }
      const isCriticalLink = !length && isCritical[from.shape] && isCritical[shape];
      const lastLink = addLink(ranks[shape], vertices[shape], offset ?? 0, isCriticalLink);
      return [...trunk.slice(0, length), lastLink];
    });
  });
  yield* reduceCrossings(rows);
  yield* assignCoordinates(rows);

  const allVertices = rows.flat();
  const left = allVertices.reduce((x, vertex) => Math.min(x, vertex.x - vertex.left), Infinity);
  for (const vertex of allVertices) vertex.x -= left;
  const heights = rows.map(() => 0);
  shapes.forEach(({ height }, i) => (heights[ranks[i]] = Math.max(heights[ranks[i]], height)));
  const tops = [0];
  // The y at which edges bend below each row: below its labels, if they shift far horizontally.
  const bendYs: number[] = [];
  for (const [index, row] of rows.slice(0, -1).entries()) {
    // An edge with a large horizontal shift needs a larger gap to be distinguishable.
    const shifts = row.flatMap((vertex) => vertex.below).map(getShift);
    const maxShift = shifts.reduce((max, shift) => Math.max(max, Math.abs(shift)), 0);
    const gap = heights[index] && heights[index + 1] ? ROW_GAP : 0.6 * ROW_GAP;
    const labelSpace = heights[index] && maxShift > ROW_GAP ? LABEL_HEIGHT : 0;
    bendYs.push(tops[index] + heights[index] + labelSpace);
    tops.push(bendYs[index] + gap - labelSpace / 2 + Math.min(30, maxShift / 14));
  }
  shapes.forEach((shape, index) => {
    shape.x = vertices[index].x - shape.width / 2;
    shape.y = tops[ranks[index]];
  });

  const unanchored = new Set(
    nets.flatMap((net, n) =>
      paths[n].filter((_, t) => net.to[t].offset === undefined).map((path) => path.at(-1)),
    ),
  );
  shapes.forEach((shape, index) => {
    const links = vertices[index].above.filter((link) => unanchored.has(link));
    spreadArrows(links, shape.width);
  });

  const routes = nets.map(({ from, to }, n) =>
    paths[n].map((path, t) => {
      const [source, target] = [shapes[from.shape], shapes[to[t].shape]];
      const points = [vertices[from.shape].x + (from.offset ?? 0), source.y + source.height];
      if (!path.length) return [...points, vertices[to[t].shape].x + (to[t].offset ?? 0), target.y];
      path.forEach((link, step) => {
        // Edges turn only between rows, so they never cross a box.
        const row = ranks[from.shape] + step;
        if (Math.abs(getShift(link)) < 0.5 && step < path.length - 1) return;
        points.push(link.upper.x + link.upperOffset, bendYs[row]);
        points.push(link.lower.x + link.lowerOffset, tops[row + 1]);
      });
      return points;
    }),
  );
  const width = allVertices.reduce((x, vertex) => Math.max(x, vertex.x + vertex.right), 0);
  return { width, height: tops.at(-1)! + heights.at(-1)!, routes };
}

const getShift = (link: Link) => link.upper.x + link.upperOffset - link.lower.x - link.lowerOffset;

/** Each shape's row, and whether it lies on a longest path. */
function assignRanks(shapes: Shape[], nets: Net[]): { ranks: number[]; isCritical: boolean[] } {
  const successors: number[][] = shapes.map(() => []);
  const hasPredecessor = shapes.map(() => false);
  for (const { from, to } of nets) {
    for (const { shape } of to.filter((end) => end.shape > from.shape)) {
      successors[from.shape].push(shape);
      hasPredecessor[shape] = true;
    }
  }
  const first = shapes.some((shape) => shape.pin === "top") ? 1 : 0;
  const ranks = shapes.map((shape): number => (shape.pin === "top" ? 0 : first));
  successors.forEach((next, index) =>
    next.forEach((to) => (ranks[to] = Math.max(ranks[to], ranks[index] + 1))),
  );
  const last = Math.max(0, ...ranks.filter((_, index) => shapes[index].pin !== "bottom"));

  const distanceToSink = shapes.map(() => 0);
  const earliest = [...ranks];
  for (let index = shapes.length - 1; index >= 0; index--) {
    const next = successors[index];
    distanceToSink[index] = next.reduce((max, to) => Math.max(max, distanceToSink[to] + 1), 0);
    const latest = next.reduce((min, to) => Math.min(min, ranks[to] - 1), Infinity);
    const shouldMove = !hasPredecessor[index] || latest - ranks[index] > MIN_SLACK;
    if (shapes[index].pin === "bottom") ranks[index] = last + 1;
    else if (!shapes[index].pin && next.length && shouldMove) ranks[index] = latest;
  }
  const pathLengths = distanceToSink.map((length, index) => length + earliest[index]);
  const longest = Math.max(0, ...pathLengths);
  return { ranks, isCritical: pathLengths.map((length) => length === longest) };
}

/** Spaces out the arrows into one box, without moving a vertical one. */
function spreadArrows(links: Link[], width: number): void {
  if (links.length < 2) return;
  links.sort((a, b) => getShift(a) - getShift(b));
  const vertical = links.findIndex((link) => Math.abs(getShift(link)) < 0.5);
  const middle = vertical < 0 ? (links.length - 1) / 2 : vertical;
  const step = Math.min(14, (width / 2 - 6) / Math.max(middle, links.length - 1 - middle));
  links.forEach((link, index) => (link.lowerOffset = (index - middle) * step));
}
