import { filterDefined, type Item } from "./graph";
import type { Box } from "./scene";
import type { Viewport } from "./viewport";

const PAN_STEP = 80;

export const SHORTCUTS: [string, string][] = [
  ["Double-click, Enter", "open or close a scope"],
  ["Drag, wheel, Shift-arrows", "pan"],
  ["Ctrl-wheel, + and −", "zoom"],
  ["Shift-click, Shift-drag", "select several"],
  ["↑ ↓ ← →", "producer, consumer, neighbours"],
  ["Backspace", "close the scope around"],
  ["P, C", "trace producers, consumers"],
  ["F, O, /", "fit, overview, search"],
];

export function listenToKeyboard(viewport: Viewport, focusSearch: () => void): void {
  const { camera, state } = viewport;

  const createArrowHandler = (dx: number, dy: number) => (event: KeyboardEvent) => {
    if (event.shiftKey) return camera.panBy(dx * PAN_STEP, dy * PAN_STEP);
    const next = findNeighbor(viewport, dx, dy);
    if (!next) return;
    state.selectItems([next]);
    camera.scrollIntoView(state.scene.findBox(next)!);
  };

  const actions: Record<string, (event: KeyboardEvent) => void> = {
    arrowup: createArrowHandler(0, -1),
    arrowdown: createArrowHandler(0, 1),
    arrowleft: createArrowHandler(-1, 0),
    arrowright: createArrowHandler(1, 0),
    enter: () => state.selection.slice(0, 1).forEach((item) => viewport.toggleItem(item)),
    backspace() {
      const parent = state.selection[0]?.parent;
      if (!parent?.parent) return;
      state.selectItems([parent]);
      if (state.scene.isExpanded(parent)) viewport.toggleItem(parent);
    },
    escape: () => (state.selection.length ? state.selectItems([]) : viewport.canvas.blur()),
    "+": () => camera.zoomBy(1.25),
    "=": () => camera.zoomBy(1.25),
    "-": () => camera.zoomBy(0.8),
    f: () => viewport.fitScene(),
    o: () => viewport.showOverview(),
    p: () => state.toggleTrace("producers"),
    c: () => state.toggleTrace("consumers"),
    "/": focusSearch,
  };

  viewport.canvas.onkeydown = (event) => {
    const action = actions[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.shiftKey && event.key === "Enter") return;
    event.preventDefault();
    event.stopPropagation();
    action(event);
  };
}

/** Up and down follow an edge; left and right go to the nearest box on that side. */
function findNeighbor({ state, camera }: Viewport, dx: number, dy: number): Item | undefined {
  const { scene, selection } = state;

  const origin = selection.length ? scene.findBox(selection[0]) : undefined;
  if (!origin)
    return scene.getCollapsedBoxes(camera.area).sort((a, b) => a.y - b.y || a.x - b.x)[0]?.item;
  if (origin.level && dy > 0) return origin.level.boxes.toSorted((a, b) => a.y - b.y)[0]?.item;

  const getOffset = (box: Box) => box.x + box.width / 2 - origin.x - origin.width / 2;
  let candidates: Box[];
  if (dx) {
    candidates = scene.getCollapsedBoxes(scene.bounds).filter((box) => getOffset(box) * dx > 1);
  } else {
    const { inputs, stubs, outputs } = scene.visibility.getBoundary(origin.item);
    const connected =
      dy < 0
        ? [...inputs, ...stubs].map((t) => t.producer!)
        : outputs.flatMap((t) => scene.visibility.getEdgeTargets(t));
    const others = new Set(connected.map((item) => scene.getVisibleAncestor(item)));
    others.delete(origin.item);
    candidates = filterDefined([...others].map((item) => scene.findBox(item)));
  }
  const getDistance = (box: Box) => Math.abs(getOffset(box)) + 4 * Math.abs(box.y - origin.y);
  return candidates.sort((a, b) => getDistance(a) - getDistance(b))[0]?.item;
}
