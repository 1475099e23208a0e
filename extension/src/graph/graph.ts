/** A model as Python sends it: a tree of items, and the tensors between its leaves. */
import type { Category } from "../base/op_colors";
import { getOrInsert } from "../base/util";

export type Kind = "node" | "input" | "output" | "missing" | "scope" | "chunk" | "stack" | "body";

export interface Op {
  index: number;
  type: string;
  domain: string;
  category: Category;
  status: "builtin" | "function" | "custom" | "unimplemented";
  parameters: string[];
}

export type Type = [element: string, dims: (number | string)[] | null];

export interface InitialState {
  title: string;
  properties: [string, string][];
  isOptimized: boolean;
  /** Colors and placements with a different revision belong to another graph. */
  revision: number;
  /** In preorder. Inputs and outputs are indices into `tensors`, or -1. */
  items: [
    kind: Kind,
    parent: number,
    name: string,
    op: number,
    caption: string,
    note: string,
    repeats: number,
    isPlumbing: number,
    inputs: number[],
    outputs: number[],
  ][];
  tensors: [name: string, type: number, value: string | null][];
  types: Type[];
  ops: Op[];
  issues: { message: string; items: number[] }[];
  /** In an optimized model, the original nodes that each node was derived from. */
  sources: Record<number, string[]>;
}

export interface Tensor {
  index: number;
  name: string;
  type: Type;
  /** For a constant, its values, or "" if there are too many. */
  value: string | null;
  producer?: Item;
  consumers: Item[];
}

export interface Item {
  /** The item's subtree is `items.slice(index, end)`. */
  index: number;
  end: number;
  kind: Kind;
  parent?: Item;
  children: Item[];
  name: string;
  op?: Op;
  caption: string;
  note: string;
  repeats: number;
  isShapeOp: boolean;
  inputs: (Tensor | undefined)[];
  outputs: (Tensor | undefined)[];
}

export const containsItem = (ancestor: Item, descendant: Item) =>
  ancestor.index <= descendant.index && descendant.index < ancestor.end;

export const filterDefined = <T>(values: (T | undefined)[]) =>
  values.filter((value) => value !== undefined);

/** A function call's tensors connect directly to the nodes of the function body. */
export const isCall = (item: Item) => item.op?.status === "function" && item.children.length > 0;

export function getAncestors(item: Item): Item[] {
  const ancestors = [];
  for (let ancestor = item.parent; ancestor; ancestor = ancestor.parent) ancestors.push(ancestor);
  return ancestors;
}

export const countElements = ([, dims]: Type) =>
  (dims ?? []).reduce<number>((count, dim) => count * Number(dim), 1);

export class Graph {
  readonly items: Item[] = [];
  readonly tensors: Tensor[];
  readonly root: Item;
  readonly issues = new Map<Item, string[]>();
  private byName?: Map<string, Item[]>;

  constructor(readonly initialState: InitialState) {
    this.tensors = initialState.tensors.map(([name, typeIndex, value], index) => {
      const type = initialState.types[typeIndex];
      return { index, name, type, value, producer: undefined, consumers: [] };
    });
    const getTensor = (index: number) => (index < 0 ? undefined : this.tensors[index]);
    for (const row of initialState.items) {
      const [kind, parent, name, op, caption, note, repeats, isShapeOp, inputs, outputs] = row;
      const item: Item = {
        index: this.items.length,
        end: this.items.length + 1,
        kind,
        parent: parent < 0 ? undefined : this.items[parent],
        children: [],
        name,
        op: op < 0 ? undefined : initialState.ops[op],
        caption,
        note,
        repeats,
        isShapeOp: isShapeOp === 1,
        inputs: inputs.map(getTensor),
        outputs: outputs.map(getTensor),
      };
      item.parent?.children.push(item);
      this.items.push(item);
    }
    this.root = this.items[0];
    for (const item of this.items.toReversed()) item.end = item.children.at(-1)?.end ?? item.end;
    for (const item of this.items) {
      if (isCall(item)) continue;
      for (const tensor of item.outputs) if (tensor) tensor.producer = item;
      for (const tensor of item.inputs) {
        if (tensor && tensor.consumers.at(-1) !== item) tensor.consumers.push(item);
      }
    }
    for (const { message, items } of initialState.issues) {
      for (const index of items)
        getOrInsert(this.issues, this.items[index], () => []).push(message);
    }
  }

  /** `item` and its descendants. */
  getSubtree(item: Item): Item[] {
    return this.items.slice(item.index, item.end);
  }

  getSubtrees(items: Item[]): Item[] {
    return items.flatMap((item) => this.getSubtree(item));
  }

  /** The names by which Python identifies a node. */
  getNodeNames(item: Item): string[] {
    if (item.kind !== "node") return [];
    const { isOptimized, sources } = this.initialState;
    return isOptimized ? (sources[item.index] ?? []) : [item.name];
  }

  findByName(name: string): Item[] {
    if (!this.byName) {
      const byName = (this.byName = new Map<string, Item[]>());
      for (const item of this.items) {
        for (const nodeName of this.getNodeNames(item))
          getOrInsert(byName, nodeName, () => []).push(item);
      }
    }
    return this.byName.get(name) ?? [];
  }

  /** `starts` and their transitive producers or consumers. */
  traceDependencies(starts: Item[], direction: Direction): Item[] {
    const isUpstream = direction === "producers";
    const visited = new Set(this.getSubtrees(starts));
    for (const item of visited) {
      if (isCall(item)) continue;
      const next = isUpstream
        ? filterDefined(item.inputs.map((tensor) => tensor?.producer))
        : item.outputs.flatMap((tensor) => tensor?.consumers ?? []);
      // No tensor connects a subgraph's inputs and outputs to its owner node.
      const owner = item.kind === (isUpstream ? "input" : "output") && getOwnerNode(item);
      if (owner) next.push(owner);
      const subtree = isUpstream && item.kind === "node" ? this.getSubtree(item) : [];
      for (const other of next.concat(subtree)) visited.add(other);
    }
    return [...visited];
  }
}

export type Direction = "producers" | "consumers";

const getOwnerNode = (item: Item) =>
  getAncestors(item).find((ancestor) => ancestor.kind === "node");

/** A set of items that counts its members in any subtree in constant time. */
export class ItemSet {
  private readonly prefixSums: Int32Array;

  constructor(graph: Graph, items: Iterable<Item>) {
    this.prefixSums = new Int32Array(graph.items.length + 1);
    for (const item of items) this.prefixSums[item.index + 1] = 1;
    for (let i = 1; i < this.prefixSums.length; i++) this.prefixSums[i] += this.prefixSums[i - 1];
  }

  has(item: Item): boolean {
    return this.prefixSums[item.index + 1] > this.prefixSums[item.index];
  }

  countInSubtree(item: Item): number {
    return this.prefixSums[item.end] - this.prefixSums[item.index];
  }
}
