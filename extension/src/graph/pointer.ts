/** Mouse, touch and wheel. */
import { h } from "../base/dom";
import { clamp } from "../base/util";
import { getToggleRect } from "./renderer";
import { type Box, rectsOverlap } from "./scene";
import { formatType } from "./text";
import type { Viewport } from "./viewport";

const DRAG_THRESHOLD = 4;

export function listenToPointer(viewport: Viewport): void {
  const { canvas, camera, state } = viewport;
  const marquee = viewport.element.appendChild(h("div.ortlab-graph-marquee", { hidden: true }));
  let gesture:
    | { x: number; y: number; lastX: number; lastY: number; isDrag: boolean; isMarquee: boolean }
    | undefined;
  let hasJustToggled = false;

  const isOnToggle = (box: Box, event: MouseEvent) => {
    const [x, y] = camera.toWorld(event.offsetX, event.offsetY);
    const point = { x, y, width: 0, height: 0 };
    return box.item.children.length > 0 && rectsOverlap(getToggleRect(box), point);
  };

  const updateHover = (event: PointerEvent) => {
    const box = viewport.hitTest(event.offsetX, event.offsetY);
    canvas.style.cursor = box && (box.nodeLabel || isOnToggle(box, event)) ? "pointer" : "";
    const types = box?.item.outputs.flatMap((t) => (t ? formatType(t.type) : [])) ?? [];
    canvas.title = box?.nodeLabel ? [box.item.name, ...types.slice(0, 4)].join("\n") : "";
  };

  const handleClick = (event: PointerEvent) => {
    const box = viewport.hitTest(event.offsetX, event.offsetY);
    hasJustToggled = box !== undefined && isOnToggle(box, event);
    if (!box) state.selectItems([]);
    else if (hasJustToggled) viewport.toggleItem(box.item);
    else if (!(event.shiftKey || event.ctrlKey || event.metaKey)) state.selectItems([box.item]);
    else if (state.selected.has(box.item))
      state.selectItems(state.selection.filter((item) => item !== box.item));
    else state.selectItems([...state.selection, box.item]);
  };

  const getDragRect = (from: { x: number; y: number }, event: PointerEvent) => ({
    x: Math.min(from.x, event.offsetX),
    y: Math.min(from.y, event.offsetY),
    width: Math.abs(event.offsetX - from.x),
    height: Math.abs(event.offsetY - from.y),
  });

  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    const { offsetX: x, offsetY: y } = event;
    gesture = { x, y, lastX: x, lastY: y, isDrag: false, isMarquee: event.shiftKey };
    canvas.setPointerCapture(event.pointerId);
  };

  // Otherwise JupyterLab handles a Shift-click by selecting a range of cells.
  canvas.onmousedown = (event) => {
    canvas.focus({ preventScroll: true });
    event.preventDefault();
  };

  canvas.onpointermove = (event) => {
    if (!gesture) return updateHover(event);
    gesture.isDrag ||=
      Math.hypot(event.offsetX - gesture.x, event.offsetY - gesture.y) > DRAG_THRESHOLD;
    if (!gesture.isDrag) return;
    if (gesture.isMarquee) {
      const { x, y, width, height } = getDragRect(gesture, event);
      marquee.hidden = false;
      marquee.style.cssText = `left:${x}px;top:${y}px;width:${width}px;height:${height}px`;
    } else camera.panBy(gesture.lastX - event.offsetX, gesture.lastY - event.offsetY);
    [gesture.lastX, gesture.lastY] = [event.offsetX, event.offsetY];
  };

  canvas.onpointerup = (event) => {
    if (gesture && !gesture.isDrag) handleClick(event);
    else if (gesture?.isMarquee) {
      const screen = getDragRect(gesture, event);
      const [x, y] = camera.toWorld(screen.x, screen.y);
      const [width, height] = [screen.width / camera.scale, screen.height / camera.scale];
      const boxes = state.scene.getCollapsedBoxes({ x, y, width, height });
      state.selectItems([...state.selection, ...boxes.map((box) => box.item)]);
    }
    endGesture();
  };

  const endGesture = (canvas.onpointercancel = () => {
    gesture = undefined;
    marquee.hidden = true;
  });

  canvas.ondblclick = (event) => {
    const item = viewport.hitTest(event.offsetX, event.offsetY)?.item;
    if (item?.children.length && !hasJustToggled) viewport.toggleItem(item);
  };

  const onWheel = (event: WheelEvent) => {
    const isZoom = event.ctrlKey || event.metaKey;
    // Until the view is clicked, the wheel scrolls the notebook past it.
    if (!isZoom && !canvas.matches(":focus")) return;
    event.preventDefault();
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 20;
    const [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
    if (isZoom) camera.zoomBy(Math.exp(-clamp(dy, -25, 25) / 100), event.offsetX, event.offsetY);
    else camera.panBy(dx, dy);
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
}
