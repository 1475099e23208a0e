import { clamp } from "../base/util";
import type { Rect } from "./scene";

const MARGIN = 20;
const MAX_SCALE = 3;
const MIN_SCALE = 0.002;

/** The transform from world coordinates to the screen. */
export class Camera {
  /** The world coordinates of the screen's top left corner. */
  x = 0;
  y = 0;
  scale = 1;
  /** The size of the screen, in pixels. */
  width = 0;
  height = 0;

  constructor(private readonly onMove: () => void) {}

  get area(): Rect {
    const { x, y, width, height, scale } = this;
    return { x, y, width: width / scale, height: height / scale };
  }

  toWorld(x: number, y: number): [number, number] {
    return [this.x + x / this.scale, this.y + y / this.scale];
  }

  /** Moves by screen pixels. */
  panBy(dx: number, dy: number): void {
    [this.x, this.y] = this.toWorld(dx, dy);
    this.onMove();
  }

  /** Zooms about a point of the screen. */
  zoomBy(factor: number, x = this.width / 2, y = this.height / 2): void {
    [this.x, this.y] = this.toWorld(x, y);
    this.scale = clamp(this.scale * factor, MIN_SCALE, MAX_SCALE);
    this.panBy(-x, -y);
  }

  centerOn(x: number, y: number): void {
    [this.x, this.y] = [x, y];
    this.panBy(-this.width / 2, -this.height / 2);
  }

  getFitScale({ width, height }: Rect): number {
    const scale = Math.min((this.width - 2 * MARGIN) / width, (this.height - 2 * MARGIN) / height);
    return clamp(scale, MIN_SCALE, 1.1);
  }

  fitRect(rect: Rect): void {
    this.scale = this.getFitScale(rect);
    this.centerOn(rect.x + rect.width / 2, rect.y + rect.height / 2);
  }

  /** Pans minimally to show `rect`. If it is too large, shows its top center. */
  scrollIntoView({ x, y, width, height }: Rect): void {
    const { area } = this;
    const margin = MARGIN / this.scale;
    const isWide = width + 2 * margin > area.width;
    this.x = Math.min(x - margin, Math.max(this.x, x + width + margin - area.width));
    if (isWide) this.x = x + (width - area.width) / 2;
    this.y = Math.min(y - margin, Math.max(this.y, y + height + margin - area.height));
    this.onMove();
  }
}
