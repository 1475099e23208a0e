import { h, resetCanvas } from "../base/dom";
import type { Theme } from "../base/theme";
import { clamp } from "../base/util";
import type { Camera } from "./camera";
import { getLowDetailColor } from "./renderer";
import type { State } from "./state";

const INSET = 5;

/** The whole scene, scaled to a strip. It is hidden while the scene fits the viewport. */
export class Minimap {
  readonly canvas = h("canvas.ortlab-graph-minimap", { hidden: true, "aria-hidden": "true" });
  private cache?: { image: HTMLCanvasElement; theme: Theme };

  constructor(
    private readonly state: State,
    private readonly camera: Camera,
  ) {
    state.onChange(() => (this.cache = undefined));
    const centerOnPointer = (event: PointerEvent) => {
      const [sx, sy] = this.getScales();
      camera.centerOn((event.offsetX - INSET) / sx, (event.offsetY - INSET) / sy);
    };
    this.canvas.onpointerdown = (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      centerOnPointer(event);
    };
    this.canvas.onpointermove = (event) =>
      this.canvas.hasPointerCapture(event.pointerId) && centerOnPointer(event);
  }

  draw(theme: Theme): void {
    const { area } = this.camera;
    const { width, height } = this.state.scene.bounds;
    const isFullyVisible =
      area.x <= 0 && area.y <= 0 && area.x + area.width >= width && area.y + area.height >= height;
    if (!this.canvas.matches(":active")) this.canvas.hidden = isFullyVisible;
    if (this.canvas.hidden) return;
    const context = resetCanvas(this.canvas);
    const [sx, sy] = this.getScales();
    if (this.cache?.theme === theme) {
      context.drawImage(this.cache.image, 0, 0, this.canvas.clientWidth, this.canvas.clientHeight);
    } else {
      this.drawBoxes(context, theme);
      const image = h("canvas", { width: this.canvas.width, height: this.canvas.height });
      image.getContext("2d")!.drawImage(this.canvas, 0, 0);
      this.cache = { image, theme };
    }
    const [left, right] = [area.x, area.x + area.width].map((x) =>
      clamp(INSET + x * sx, 1, this.canvas.clientWidth - 1),
    );
    context.strokeStyle = theme.accent;
    context.lineWidth = 1.5;
    context.strokeRect(left, INSET + area.y * sy, right - left, Math.max(2, area.height * sy));
  }

  private getScales(): [number, number] {
    const { width, height } = this.state.scene.bounds;
    const { clientWidth, clientHeight } = this.canvas;
    return [(clientWidth - 2 * INSET) / width, (clientHeight - 2 * INSET) / height];
  }

  private drawBoxes(context: CanvasRenderingContext2D, theme: Theme): void {
    const { state } = this;
    const [sx, sy] = this.getScales();
    context.strokeStyle = theme.border;
    for (const box of state.scene.iterateBoxes(state.scene.bounds)) {
      const [x, y] = [INSET + box.x * sx, INSET + box.y * sy];
      const [width, height] = [Math.max(2, box.width * sx), Math.max(1, box.height * sy)];
      if (box.nodeLabel) {
        context.fillStyle = getLowDetailColor(box, state, theme);
        context.fillRect(x, y, width, height);
      } else context.strokeRect(x, y, width, height);
    }
  }
}
