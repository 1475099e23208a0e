/** The view's observable state: expanded scopes, selection, trace and search matches. */
import { getOrInsert } from "../base/util";
import { EdgeVisibility } from "./edge_visibility";
import { containsItem, getAncestors, ItemSet } from "./graph";
import type { Direction, Graph, Item, Tensor } from "./graph";
import type { Heatmap } from "./heatmap";
import type { Placement } from "./placement";
import { Scene } from "./scene";

/** Shape ops start hidden in a graph with more nodes than this, unless they are over 90% of it. */
const MAX_SMALL_GRAPH_NODES = 40;

export type Change = "layout" | "selection" | "trace" | "matches" | "heatmap" | "visibility";

export class State {
  scene: Scene;
  readonly itemsWithIssues: ItemSet;
  readonly shapeOpCount: number;
  selection: Item[] = [];
  selected: ItemSet;
  direction?: Direction;
  traced?: ItemSet;
  matches?: ItemSet;
  heatmap?: Heatmap;
  private highlights?: Map<Tensor, Item[]>;
  private cachedScale?: number;
  private readonly listeners: ((change: Change) => void)[] = [];

  constructor(readonly graph: Graph) {
    const nodes = graph.items.filter((item) => item.op);
    this.shapeOpCount = nodes.filter((item) => item.isShapeOp).length;
    const showsShapeOps =
      nodes.length <= MAX_SMALL_GRAPH_NODES || this.shapeOpCount > 0.9 * nodes.length;
    this.scene = new Scene(graph, new EdgeVisibility(graph, showsShapeOps));
    this.selected = new ItemSet(graph, []);
    this.itemsWithIssues = new ItemSet(graph, graph.issues.keys());
  }

  onChange(listener: (change: Change) => void): void {
    this.listeners.push(listener);
  }

  selectItems(items: Item[]): void {
    this.selection = removeDescendants(items);
    this.selected = new ItemSet(this.graph, this.selection);
    this.traced = this.computeTrace();
    this.notifyListeners("selection");
  }

  toggleTrace(direction: Direction): void {
    this.direction = direction === this.direction ? undefined : direction;
    this.traced = this.computeTrace();
    this.notifyListeners("trace");
  }

  setMatches(items: Item[] | undefined): void {
    this.matches = items && new ItemSet(this.graph, items);
    this.notifyListeners("matches");
  }

  setHeatmap(heatmap: Heatmap | undefined): void {
    this.heatmap = heatmap;
    this.notifyListeners("heatmap");
  }

  get placement(): Placement | undefined {
    return this.scene.visibility.placement;
  }

  setScene(scene: Scene): void {
    const change = scene.visibility === this.scene.visibility ? "layout" : "visibility";
    this.scene = scene;
    this.notifyListeners(change);
  }

  setExpanded(items: Item[], isExpanded: boolean): void {
    for (const item of items) this.scene.setExpanded(item, isExpanded);
    this.notifyListeners("layout");
  }

  /** The node names of the selection, as Python identifies them. */
  get selectedNames(): string[] {
    const nodes = this.graph.getSubtrees(this.selection);
    return [...new Set(nodes.flatMap((node) => this.graph.getNodeNames(node)))];
  }

  /** The items for `names`. A group replaces its nodes if all of them are named. */
  resolveNames(names: string[]): Item[] {
    const { graph } = this;
    // The original model has no node for a copy, so its name maps to the item that lists it.
    const allCopies = [...(this.placement?.copies.values() ?? [])].flat();
    const copies = new Map(allCopies.map(({ name, item }) => [name, item]));
    const nodes = names.flatMap((name) => copies.get(name) ?? graph.findByName(name));
    const namedItems = new ItemSet(graph, nodes);
    const opItems = graph.items.filter((item) => item.op);
    const ops = new ItemSet(graph, opItems);
    const isFullyNamed = (item: Item) => {
      const count = namedItems.countInSubtree(item);
      return item !== graph.root && count > 1 && count === ops.countInSubtree(item);
    };
    const items = nodes.map((node) => getAncestors(node).findLast(isFullyNamed) ?? node);
    return removeDescendants(items);
  }

  /** For each tensor adjacent to the selection or on the trace, the consumers to highlight. */
  get highlightedEdges(): Map<Tensor, Item[]> {
    if (this.highlights) return this.highlights;
    const { visibility } = this.scene;
    const highlights = (this.highlights = new Map<Tensor, Item[]>());
    const { traced } = this;
    if (traced) {
      for (const tensor of this.graph.tensors) {
        if (!tensor.producer || !traced.has(tensor.producer)) continue;
        const consumers = tensor.consumers.filter((consumer) => traced.has(consumer));
        highlights.set(tensor, consumers);
      }
      return highlights;
    }
    for (const item of this.selection) {
      const { inputs, stubs, outputs } = visibility.getBoundary(item);
      for (const tensor of [...inputs, ...stubs]) {
        const consumers = item.children.length
          ? tensor.consumers.filter((consumer) => containsItem(item, consumer))
          : [item];
        const targets = getOrInsert(highlights, tensor, () => []);
        for (const consumer of consumers) targets.push(consumer);
      }
      const isOutside = (consumer: Item) => !containsItem(item, consumer);
      for (const tensor of outputs) highlights.set(tensor, tensor.consumers.filter(isOutside));
    }
    return highlights;
  }

  /** The limit of the color scale: the largest magnitude among the collapsed boxes. */
  get heatmapScale(): number {
    const { scene } = this;
    const getItems = () => scene.getCollapsedBoxes(scene.bounds).map((box) => box.item);
    return (this.cachedScale ??= this.heatmap!.getMaxMagnitude(getItems()));
  }

  private computeTrace(): ItemSet | undefined {
    if (!this.selection.length) this.direction = undefined;
    const { graph, selection, direction } = this;
    return direction && new ItemSet(graph, graph.traceDependencies(selection, direction));
  }

  private notifyListeners(change: Change): void {
    this.highlights = this.cachedScale = undefined;
    for (const listener of this.listeners) listener(change);
  }
}

/** `items` in preorder, without those that descend from another. */
function removeDescendants(items: Item[]): Item[] {
  const roots: Item[] = [];
  for (const item of items.toSorted((a, b) => a.index - b.index)) {
    if (!roots.length || !containsItem(roots.at(-1)!, item)) roots.push(item);
  }
  return roots;
}
