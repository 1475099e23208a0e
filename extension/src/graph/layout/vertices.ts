/** The layered graph: rows of vertices, with links between adjacent rows. */

export interface Vertex {
  /** Its extent from `x`, including spacing. */
  left: number;
  right: number;
  /** A dummy vertex of an edge that spans the row, rather than a box. */
  isBend: boolean;
  above: Link[];
  below: Link[];
  /** Its index in its row. */
  position: number;
  x: number;
}

export interface Link {
  upper: Vertex;
  lower: Vertex;
  /** Where the link meets each vertex, from its `x`. */
  upperOffset: number;
  lowerOffset: number;
  /** The priority of making the link vertical. */
  weight: number;
}

/** Sort keys for link endpoints along a row, including ports within a vertex. */
export const getUpperPosition = (link: Link) => getPortPosition(link.upper, link.upperOffset);
export const getLowerPosition = (link: Link) => getPortPosition(link.lower, link.lowerOffset);

const getPortPosition = (vertex: Vertex, offset: number) =>
  vertex.position + 0.5 + offset / (2 * vertex.left + 1);
