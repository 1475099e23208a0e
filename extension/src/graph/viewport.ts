/** The graph's canvas: rendering and navigation. */
import { h, onResize, resetCanvas, throttleToFrame } from "../base/dom";
import { runTimeSliced, runToCompletion } from "../base/scheduler";
import { getTheme, onThemeChange, type Theme } from "../base/theme";
import { clamp } from "../base/util";
import { Camera } from "./camera";
import { filterDefined, getAncestors, type Item } from "./graph";
import { Minimap } from "./minimap";
import { CanvasBackend } from "./render_backends";
import { Renderer } from "./renderer";
import { type Box, type Rect, rectsOverlap, type Scene } from "./scene";
import type { State } from "./state";

/** The minimum scale that the view selects automatically. */
const MIN_AUTO_SCALE = 0.72;
const MIN_BOXES = 3;
const MAX_ATTEMPTS = 20;
const MAX_CHILDREN = 30;
const MAX_REVEALED = 30;
/** `expandAll` stops at about this many boxes. */
const MAX_EXPANDED_BOXES = 4000;

export class Viewport {
  readonly canvas = h("canvas.ortlab-graph-canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": "Model graph. Arrow keys move between nodes, and Enter opens a scope.",
  });
  readonly element: HTMLElement;
  readonly redraw = throttleToFrame(() => this.drawScene());
  readonly camera = new Camera(this.redraw);
  /** Resolves when the canvas has a size and its first frame is drawn. */
  readonly firstFrame: Promise<void>;
  theme: Theme;
  readonly minimap: Minimap;
  private pendingLayouts = 0;

  constructor(
    readonly state: State,
    readonly signal: AbortSignal,
  ) {
    this.minimap = new Minimap(state, this.camera);
    this.element = h("div.ortlab-graph-viewport", this.canvas);
    this.theme = getTheme(this.element);
    state.onChange(this.redraw);
    onThemeChange(() => {
      this.theme = getTheme(this.element);
      this.redraw();
    }, signal);
    this.firstFrame = new Promise((resolve) => {
      onResize(this.canvas, () => this.updateSize() && resolve(), signal);
      // A notebook skips layout for off-screen cells, so `ResizeObserver` does not fire there.
      const pollSize = () => {
        if (this.camera.width || this.updateSize()) resolve();
        else if (!signal.aborted) setTimeout(pollSize, 200);
      };
      setTimeout(pollSize);
    });
  }

  drawScene(): void {
    const { camera, state, theme } = this;
    if (!camera.width || !this.canvas.clientWidth) return;
    const context = resetCanvas(this.canvas);
    context.scale(camera.scale, camera.scale);
    context.translate(-camera.x, -camera.y);
    const backend = new CanvasBackend(context);
    runToCompletion(new Renderer(backend, state, theme, camera.area, camera.scale).renderScene());
    this.minimap.draw(theme);
  }

  /** The innermost box at a point of the screen. */
  hitTest(screenX: number, screenY: number): Box | undefined {
    const [x, y] = this.camera.toWorld(screenX, screenY);
    return [...this.state.scene.iterateBoxes({ x, y, width: 0, height: 0 })].at(-1);
  }

  fitScene(): void {
    this.camera.fitRect(this.state.scene.bounds);
  }

  /** Expands or collapses `item`, keeping its screen position. */
  toggleItem(item: Item): void {
    const { state, camera } = this;
    const isExpanding = !state.scene.isExpanded(item);
    this.applyAnchored(item, () => state.setExpanded([item], isExpanding));
    const box = state.scene.findBox(item);
    if (!box) return;
    if (isExpanding)
      camera.scale = Math.max(camera.scale, Math.min(MIN_AUTO_SCALE, camera.getFitScale(box)));
    const { bounds } = state.scene;
    camera.scrollIntoView(camera.getFitScale(bounds) >= Math.min(camera.scale, 1.1) ? bounds : box);
  }

  /** Applies `change` and lays out asynchronously. The old scene is displayed meanwhile. */
  async updateLayout(change: (scene: Scene) => void): Promise<void> {
    const { state, canvas, signal } = this;
    const next = state.scene.clone();
    const { version } = next;
    change(next);
    if (!this.camera.width) return state.setScene(next);
    canvas.ariaBusy = String(++this.pendingLayouts > 0);
    await runTimeSliced(next.computeLayout(), signal);
    canvas.ariaBusy = String(--this.pendingLayouts > 0);
    if (signal.aborted) return;
    if (version !== state.scene.version) return this.updateLayout(change);
    this.applyAnchored(this.findAnchor(), () => state.setScene(next));
  }

  /** Expands the selection, or else the whole graph, breadth first. */
  expandAll(): void {
    const { graph, scene, selection } = this.state;
    const groups = selection.some((item) => item.children.length) ? [...selection] : [graph.root];
    let boxCount = 0;
    const expanded: Item[] = [];
    for (const item of groups) {
      if ((boxCount += scene.visibility.getVisibleChildren(item).length) > MAX_EXPANDED_BOXES)
        break;
      expanded.push(item);
      groups.push(...item.children.filter((child) => child.children.length));
    }
    void this.updateLayout((next) => expanded.forEach((item) => next.setExpanded(item, true)));
  }

  /** Restores the initial view: expands the largest scopes while the scene stays legible. */
  showOverview(): void {
    const { state, camera } = this;
    const { scene, graph } = state;
    for (const item of graph.items) if (item.parent) scene.setExpanded(item, false);
    const { visibility } = scene;
    const hasNodes = (item: Item) => graph.getSubtree(item).some((inner) => inner.op);
    let collapsed = visibility.getVisibleChildren(graph.root).filter(hasNodes);
    const attempted = new Set<Item>();
    while (attempted.size < MAX_ATTEMPTS) {
      const isSparse = collapsed.length < MIN_BOXES;
      // A stack repeats the preceding layer, so it is expanded only if there are too few boxes.
      const getSubtreeSize = (item: Item) => (item.kind === "stack" ? 0 : item.end - item.index);
      const [next] = collapsed
        .filter((item) => item.children.length && !attempted.has(item))
        .filter((item) => isSparse || getSubtreeSize(item))
        .sort((a, b) => getSubtreeSize(b) - getSubtreeSize(a));
      if (!next || (!isSparse && camera.getFitScale(scene.bounds) < MIN_AUTO_SCALE)) break;
      attempted.add(next);
      if (!isSparse && visibility.getVisibleChildren(next).length > MAX_CHILDREN) continue;
      scene.setExpanded(next, true);
      if (isSparse || camera.getFitScale(scene.bounds) >= MIN_AUTO_SCALE) {
        const children = visibility.getVisibleChildren(next).filter(hasNodes);
        collapsed = [...collapsed.filter((item) => item !== next), ...children];
      } else scene.setExpanded(next, false);
    }
    state.setExpanded([], true);
    this.fitScene();
    if (camera.scale >= 0.9 * MIN_AUTO_SCALE) return;
    camera.scale = 0.85;
    const [first] = scene.rootLevel.boxes.toSorted((a, b) => a.y - b.y);
    const isNarrow = scene.bounds.width < camera.area.width;
    camera.centerOn(isNarrow ? scene.bounds.width / 2 : first.x + first.width / 2, 0);
    camera.panBy(0, camera.height / 2 - 20);
  }

  /** Expands the ancestors of `items`, if they are few, and scrolls them into view. */
  revealItems(items: Item[]): void {
    const { state, camera } = this;
    if (!items.length || items.length > MAX_REVEALED) return;
    const { visibility } = state.scene;
    if (!visibility.showsShapeOps && !items.some((item) => visibility.isVisible(item)))
      return void this.updateLayout((scene) => scene.setShapeOpsVisible(true)).then(
        () => this.signal.aborted || this.revealItems(items),
      );
    const { version } = state.scene;
    state.setExpanded(items.flatMap(getAncestors), true);
    const boxes = filterDefined(items.map((item) => state.scene.findBox(item)));
    if (!boxes.length) return;
    const bounds = getBoundingRect(boxes);
    const target = camera.getFitScale(bounds) >= MIN_AUTO_SCALE ? bounds : boxes[0];
    const isLegible = camera.scale >= MIN_AUTO_SCALE && rectsOverlap(target, camera.area);
    if (version !== state.scene.version || !isLegible) {
      camera.scale = clamp(camera.getFitScale(target), MIN_AUTO_SCALE, 1);
      camera.centerOn(target.x + target.width / 2, target.y + target.height / 2);
      const parentBox = items[0].parent && state.scene.findBox(items[0].parent);
      const { x, width } = parentBox ?? state.scene.bounds;
      camera.scrollIntoView({ ...target, x, width });
    }
    camera.scrollIntoView(target);
  }

  /** Selects `item` and reveals it. */
  goToItem(item: Item): void {
    this.state.selectItems([item]);
    this.revealItems([item]);
  }

  /** The visible selected item, or else the item nearest the viewport's center. */
  private findAnchor(): Item | undefined {
    const { area } = this.camera;
    const getDistance = (box: Box) =>
      Math.hypot(box.x - area.x - area.width / 2, box.y - area.y - area.height / 2);
    const boxes = this.state.scene.getCollapsedBoxes(area).filter((box) => !box.item.isShapeOp);
    const selected = boxes.find((box) => this.state.selected.has(box.item));
    return (selected ?? boxes.sort((a, b) => getDistance(a) - getDistance(b))[0])?.item;
  }

  /** Keeps the screen position of `item` while `change` modifies the layout. */
  private applyAnchored(item: Item | undefined, change: () => void): void {
    const { state } = this;
    const anchors = item ? [item, ...getAncestors(item)] : [];
    const before = anchors.map((anchor) => state.scene.findBox(anchor));
    change();
    for (const [index, oldBox] of before.entries()) {
      const newBox = oldBox && state.scene.findBox(anchors[index]);
      if (!oldBox || !newBox) continue;
      const dx = newBox.x + newBox.width / 2 - oldBox.x - oldBox.width / 2;
      this.camera.panBy(dx * this.camera.scale, (newBox.y - oldBox.y) * this.camera.scale);
      return;
    }
    this.fitScene();
  }

  /** Returns whether the canvas has a size. */
  private updateSize(): boolean {
    const { camera } = this;
    const { clientWidth: width, clientHeight: height } = this.canvas;
    if (!width || !height) return false;
    const widthDelta = camera.width && width - camera.width;
    const isFirst = !camera.width;
    Object.assign(camera, { width, height });
    camera.panBy(-widthDelta / 2, 0);
    if (isFirst) {
      this.theme = getTheme(this.element);
      this.showOverview();
      this.revealItems(this.state.selection);
    }
    this.drawScene();
    return true;
  }
}

function getBoundingRect(rects: Rect[]): Rect {
  const x = Math.min(...rects.map((rect) => rect.x));
  const y = Math.min(...rects.map((rect) => rect.y));
  const width = Math.max(...rects.map((rect) => rect.x + rect.width)) - x;
  return { x, y, width, height: Math.max(...rects.map((rect) => rect.y + rect.height)) - y };
}
