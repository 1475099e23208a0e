/**
 * The scene's geometry. Each expanded item has its own layout, so toggling one invalidates only
 * its ancestors.
 */
import { runToCompletion } from "../base/scheduler";
import { getOrInsert } from "../base/util";
import { formatCount } from "../components/number_format";
import { EdgeVisibility } from "./edge_visibility";
import { containsItem, getAncestors, type Graph, type Item, type Tensor } from "./graph";
import { computeLayeredLayout, type Endpoint, type Shape } from "./layout/layered";
import * as labeling from "./node_label";
import type { Placement } from "./placement";
import { BODY_FONT, formatShortType, measureText, SMALL_FONT, TITLE_FONT } from "./text";

const MARGIN = 4;
const LABEL_GAP = 6;
/** If more tensors than this cross an expanded item's boundary, edges end at its frame. */
const MAX_PORTS = 48;

export interface Rect {
  x: number;
  y: number;
  width: number;
  height: number;
}

/** An item in its level: collapsed, with a `nodeLabel`, or expanded, with its own `level`. */
export interface Box extends Rect {
  item: Item;
  nodeLabel?: labeling.NodeLabel;
  level?: Level;
}

export interface Edge {
  points: number[];
  tensors: Tensor[];
  /** Absent if the edge leaves the level. */
  to?: Item;
  hasArrow: boolean;
  closesCycle: boolean;
}

export interface Level {
  item: Item;
  width: number;
  height: number;
  boxes: Box[];
  edges: Edge[];
  labels: { x: number; y: number; text: string }[];
  /** The x at which each tensor crosses the top or the bottom. */
  ports: Map<Tensor, number>;
}

export const rectsOverlap = (a: Rect, b: Rect) =>
  a.x <= b.x + b.width && b.x <= a.x + a.width && a.y <= b.y + b.height && b.y <= a.y + a.height;

export class Scene {
  /** Incremented whenever the layout changes. */
  version = 0;
  private expanded = new Set<Item>();
  private levels = new Map<Item, Level>();
  private nodeLabels = new Map<Item, labeling.NodeLabel>();

  constructor(
    readonly graph: Graph,
    public visibility: EdgeVisibility,
  ) {}

  get rootLevel(): Level {
    return this.getLevel(this.graph.root);
  }

  get bounds(): Rect {
    return { x: 0, y: 0, width: this.rootLevel.width, height: this.rootLevel.height };
  }

  /** A copy that can be modified and laid out while this scene is displayed. */
  clone(): Scene {
    const scene = new Scene(this.graph, this.visibility);
    scene.version = this.version;
    scene.expanded = new Set(this.expanded);
    scene.levels = new Map(this.levels);
    scene.nodeLabels = new Map(this.nodeLabels);
    return scene;
  }

  /** Computes the layout incrementally. Otherwise it is computed synchronously on first use. */
  *computeLayout(item = this.graph.root): Generator<void> {
    if (!this.isExpanded(item)) this.createBox(item);
    else if (!this.levels.has(item)) this.levels.set(item, yield* this.layOutLevel(item));
    yield;
  }

  setShapeOpsVisible(isVisible: boolean): void {
    this.setVisibility(new EdgeVisibility(this.graph, isVisible, this.visibility.placement));
  }

  setPlacement(placement: Placement | undefined): void {
    this.setVisibility(new EdgeVisibility(this.graph, this.visibility.showsShapeOps, placement));
  }

  private setVisibility(visibility: EdgeVisibility): void {
    this.visibility = visibility;
    this.levels.clear();
    this.nodeLabels.clear();
    this.version++;
  }

  isExpanded(item: Item): boolean {
    return this.expanded.has(item) || item === this.graph.root;
  }

  setExpanded(item: Item, isExpanded: boolean): void {
    if (!item.children.length || this.isExpanded(item) === isExpanded) return;
    if (isExpanded) this.expanded.add(item);
    else this.expanded.delete(item);
    for (const ancestor of getAncestors(item)) this.levels.delete(ancestor);
    this.version++;
  }

  /** `item` if it is drawn, or else its outermost collapsed ancestor. */
  getVisibleAncestor(item: Item): Item {
    return getAncestors(item).findLast((ancestor) => !this.isExpanded(ancestor)) ?? item;
  }

  /** The box of `item`, or of its collapsed ancestor, in world coordinates. */
  findBox(item: Item): Box | undefined {
    let level = this.rootLevel;
    let [x, y] = [0, 0];
    for (;;) {
      const box = level.boxes.find((candidate) => containsItem(candidate.item, item));
      if (!box) return undefined;
      [x, y] = [x + box.x, y + box.y];
      if (box.item === item || !box.level) return { ...box, x, y };
      level = box.level;
    }
  }

  /** The boxes that intersect `area`, in world coordinates and in preorder. */
  *iterateBoxes(area: Rect, level = this.rootLevel, x = 0, y = 0): Generator<Box> {
    for (const box of level.boxes) {
      const worldBox = { ...box, x: x + box.x, y: y + box.y };
      if (!rectsOverlap(worldBox, area)) continue;
      yield worldBox;
      if (box.level) yield* this.iterateBoxes(area, box.level, worldBox.x, worldBox.y);
    }
  }

  getCollapsedBoxes(area: Rect): Box[] {
    return [...this.iterateBoxes(area)].filter((box) => box.nodeLabel);
  }

  private getLevel(item: Item): Level {
    if (!this.levels.has(item)) runToCompletion(this.computeLayout(item));
    return this.levels.get(item)!;
  }

  private createBox(item: Item): Box {
    if (this.isExpanded(item)) {
      const level = this.getLevel(item);
      return { item, level, x: 0, y: 0, width: level.width, height: level.height };
    }
    const nodeLabel = getOrInsert(this.nodeLabels, item, () =>
      labeling.createNodeLabel(item, this.visibility),
    );
    return { item, nodeLabel, x: 0, y: 0, width: nodeLabel.width, height: nodeLabel.height };
  }

  private *layOutLevel(item: Item): Generator<void, Level> {
    const visibleChildren = this.visibility.getVisibleChildren(item);
    for (const child of visibleChildren) yield* this.computeLayout(child);
    const boxes = visibleChildren.map((child) => this.createBox(child));
    const { inputs, outputs } = this.getPorts(item);
    const emptyShape = { width: 0, height: 0, labelExtent: 0, x: 0, y: 0 };
    const shapes: Shape[] = [
      ...inputs.map((): Shape => ({ ...emptyShape, pin: "top" })),
      ...boxes.map(({ width, height }) => ({ ...emptyShape, width, height })),
      ...outputs.map((): Shape => ({ ...emptyShape, pin: "bottom" })),
    ];
    const getBox = (shape: number): Box | undefined => boxes[shape - inputs.length];
    const getEndpoint = (shape: number, tensor: Tensor): Endpoint => {
      const level = getBox(shape)?.level;
      const x = level?.ports.get(tensor);
      return { shape, offset: x === undefined ? undefined : x - level!.width / 2 };
    };

    const sources = new Map(inputs.map((tensor, index) => [tensor, index]));
    boxes.forEach((box, index) => {
      for (const tensor of this.visibility.getBoundary(box.item).outputs)
        sources.set(tensor, inputs.length + index);
    });
    const bundles = new EdgeBundles();
    const connectTensor = (tensor: Tensor, shape: number) => {
      const source = sources.get(tensor);
      if (source !== undefined)
        bundles.addEdge(getEndpoint(source, tensor), getEndpoint(shape, tensor), tensor);
    };
    boxes.forEach((box, index) => {
      for (const tensor of this.visibility.getBoundary(box.item).inputs)
        connectTensor(tensor, inputs.length + index);
    });
    outputs.forEach((tensor, index) => connectTensor(tensor, inputs.length + boxes.length + index));

    const nets = bundles.getNets();
    const labeledShapes = nets.flatMap(({ from, tensors }) => {
      // A tensor that enters through a port is labeled at its producer.
      if (!getBox(from.shape) || from.offset !== undefined) return [];
      const { length } = tensors;
      const text = length > 1 ? formatCount(length, "tensor") : formatShortType(tensors[0].type);
      shapes[from.shape].labelExtent = LABEL_GAP + measureText(text, SMALL_FONT);
      return [{ shape: shapes[from.shape], text }];
    });
    const layout = yield* computeLayeredLayout(shapes, nets);

    const isRoot = item === this.graph.root;
    const title = measureText(labeling.getTitle(item), TITLE_FONT);
    const subtitle = measureText(labeling.getSubtitle(item), BODY_FONT);
    const header = title + subtitle + labeling.TOGGLE_WIDTH + 3 * labeling.PADDING;
    const width = Math.max(layout.width + 2 * MARGIN, isRoot ? 0 : header);
    const dx = (width - layout.width) / 2;
    const dy = isRoot ? 0 : inputs.length ? labeling.HEADER_HEIGHT - 8 : labeling.HEADER_HEIGHT + 8;
    const height = layout.height + dy + (isRoot ? 0 : outputs.length ? 4 : 14);
    boxes.forEach((box, index) => {
      box.x = shapes[inputs.length + index].x + dx;
      box.y = shapes[inputs.length + index].y + dy;
    });
    const edges = nets.flatMap((net, n) =>
      net.to.map((to, t): Edge => {
        const points = layout.routes[n][t].map((value, index) => value + (index % 2 ? dy : dx));
        if (!getBox(net.from.shape)) points.unshift(points[0], 0);
        if (!getBox(to.shape)) points.push(points.at(-2)!, height);
        const target = getBox(to.shape)?.item;
        const hasArrow = target !== undefined && to.offset === undefined;
        const closesCycle = to.shape <= net.from.shape;
        return { points, tensors: to.tensors, to: target, hasArrow, closesCycle };
      }),
    );
    const labels = labeledShapes.map(({ shape: { x, y, width, height }, text }) => {
      return { x: x + width / 2 + LABEL_GAP + dx, y: y + height + 11 + dy, text };
    });
    const pinned = shapes.filter((shape) => shape.pin);
    const ports = new Map([...inputs, ...outputs].map((tensor, i) => [tensor, pinned[i].x + dx]));
    return { item, width, height, boxes, edges, labels, ports };
  }

  private getPorts(item: Item): { inputs: Tensor[]; outputs: Tensor[] } {
    if (item === this.graph.root) return { inputs: [], outputs: [] };
    const { inputs, outputs } = this.visibility.getBoundary(item);
    if (inputs.length + outputs.length > MAX_PORTS) return { inputs: [], outputs: [] };
    // The inputs and outputs of an If or a Loop itself stop at its frame.
    const isInside = (other: Item) => other !== item && containsItem(item, other);
    return {
      inputs: inputs.filter((tensor) => this.visibility.getEdgeTargets(tensor).some(isInside)),
      outputs: outputs.filter((tensor) => isInside(tensor.producer!)),
    };
  }
}

type Target = Endpoint & { tensors: Tensor[] };

/** Groups tensors into one net per source endpoint, with one edge per target endpoint. */
class EdgeBundles {
  private readonly bySource = new Map<string, { from: Endpoint; to: Map<string, Target> }>();

  addEdge(from: Endpoint, to: Endpoint, tensor: Tensor): void {
    const [source, target] = [from, to].map(({ shape, offset }) => `${shape} ${offset}`);
    const net = getOrInsert(this.bySource, source, () => ({ from, to: new Map() }));
    getOrInsert(net.to, target, () => ({ ...to, tensors: [] })).tensors.push(tensor);
  }

  getNets(): { from: Endpoint; to: Target[]; tensors: Tensor[] }[] {
    return [...this.bySource.values()].map(({ from, to }) => {
      const targets = [...to.values()];
      return { from, to: targets, tensors: [...new Set(targets.flatMap((end) => end.tensors))] };
    });
  }
}
