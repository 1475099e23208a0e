/** Which tensors are drawn as edges, which as stubs, and which not at all. */
import { getOrInsert } from "../base/util";
import { containsItem, type Graph, isCall, type Item, type Tensor } from "./graph";
import type { Placement } from "./placement";

const MIN_SHARED_SCOPES = 5;
const MIN_SHARED_CONSUMERS = 24;

export interface Boundary {
  inputs: Tensor[];
  outputs: Tensor[];
  /** Inputs that are listed in the box instead of drawn as edges. */
  stubs: Tensor[];
}

export class EdgeVisibility {
  private readonly consumers: Item[][];
  private readonly shared = new Set<Tensor>();
  private readonly boundaries = new Map<Item, Boundary>();
  private readonly hidden: Uint8Array;

  constructor(
    readonly graph: Graph,
    readonly showsShapeOps: boolean,
    readonly placement?: Placement,
  ) {
    this.hidden = new Uint8Array(graph.items.length);
    if (!showsShapeOps) {
      for (const item of graph.items.toReversed()) {
        const isHideable = item.kind === "node" ? item.isShapeOp : item.children.length > 0;
        const isHidden = isHideable && item.children.every((child) => !this.isVisible(child));
        const isAnnotated = graph.issues.has(item) || placement?.copies.has(item);
        this.hidden[item.index] = Number(isHidden && !isAnnotated);
      }
    }
    this.consumers = graph.tensors.map((tensor) => {
      if (!tensor.producer || !this.isVisible(tensor.producer)) return [];
      const consumers = tensor.consumers.filter((consumer) => this.isVisible(consumer));
      if (consumers.length < MIN_SHARED_SCOPES) return consumers;
      const scopes = new Set(consumers.map((consumer) => consumer.parent));
      if (scopes.size < MIN_SHARED_SCOPES && consumers.length < MIN_SHARED_CONSUMERS)
        return consumers;
      this.shared.add(tensor);
      // One edge remains, so that the producer is laid out near its first consumer.
      return consumers.slice(0, 1);
    });
  }

  isVisible(item: Item): boolean {
    return !this.hidden[item.index];
  }

  /** The visible items in the subtrees of `items`. */
  getVisibleItems(items: Item[]): Item[] {
    return this.graph.getSubtrees(items).filter((item) => this.isVisible(item));
  }

  getVisibleChildren(item: Item): Item[] {
    return item.children.filter((child) => this.isVisible(child));
  }

  isShared(tensor: Tensor): boolean {
    return this.shared.has(tensor);
  }

  /** The consumers of `tensor` that have a drawn edge. */
  getEdgeTargets(tensor: Tensor): Item[] {
    return this.consumers[tensor.index];
  }

  /** The tensors that enter and leave an item. */
  getBoundary(item: Item): Boundary {
    return getOrInsert(this.boundaries, item, () => this.computeBoundary(item));
  }

  private computeBoundary(item: Item): Boundary {
    const inputs = new Set<Tensor>();
    const stubs = new Set<Tensor>();
    const outputs = [];
    const isOutside = (other: Item) => !containsItem(item, other);
    for (const descendant of this.graph.getSubtree(item)) {
      if (!this.isVisible(descendant) || isCall(descendant)) continue;
      for (const tensor of descendant.inputs) {
        if (!tensor?.producer || !this.isVisible(tensor.producer)) continue;
        if (containsItem(item, tensor.producer)) continue;
        const isStub = this.isShared(tensor) && this.getEdgeTargets(tensor)[0] !== descendant;
        (isStub ? stubs : inputs).add(tensor);
      }
      for (const tensor of descendant.outputs) {
        if (tensor && this.getEdgeTargets(tensor).some(isOutside)) outputs.push(tensor);
      }
    }
    return { inputs: [...inputs], outputs, stubs: [...stubs].filter((t) => !inputs.has(t)) };
  }
}
