/** Drawing primitives, with canvas and SVG implementations. */
import { FONT } from "../base/theme";
import type { Rect } from "./scene";
import { type Font, toCssFont } from "./text";

export interface Style {
  fill?: string;
  stroke?: string;
  width?: number;
  isDashed?: boolean;
}

export interface RenderBackend {
  opacity: number;
  /** `path` is SVG path data. */
  drawPath(path: string, style: Style): void;
  /** Much faster than `drawPath`. */
  fillRect(rect: Rect, fill: string): void;
  /** `y` is the middle of the line. A halo keeps text legible over edges. */
  drawText(text: string, x: number, y: number, font: Font, color: string, halo?: string): void;
}

const DASHES = [5, 4];

export function createRoundedPath({ x, y, width, height }: Rect, top: number, bottom = top) {
  const createArc = (r: number, dx: number, dy: number) => `a${r} ${r} 0 0 1 ${dx * r} ${dy * r}`;
  const side = height - top - bottom;
  return (
    `M${x + top} ${y}h${width - 2 * top}${createArc(top, 1, 1)}v${side}${createArc(bottom, -1, 1)}` +
    `h${2 * bottom - width}${createArc(bottom, -1, -1)}v${-side}${createArc(top, 1, -1)}z`
  );
}

export class CanvasBackend implements RenderBackend {
  private font?: Font;

  constructor(private readonly context: CanvasRenderingContext2D) {
    context.textBaseline = "middle";
    context.lineJoin = "round";
  }

  set opacity(value: number) {
    this.context.globalAlpha = value;
  }

  drawPath(path: string, { fill, stroke, width = 1, isDashed }: Style): void {
    const { context } = this;
    const shape = new Path2D(path);
    if (fill) {
      context.fillStyle = fill;
      context.fill(shape);
    }
    if (stroke) {
      context.strokeStyle = stroke;
      context.lineWidth = width;
      if (isDashed) context.setLineDash(DASHES);
      context.stroke(shape);
      if (isDashed) context.setLineDash([]);
    }
  }

  fillRect({ x, y, width, height }: Rect, fill: string): void {
    this.context.fillStyle = fill;
    this.context.fillRect(x, y, width, height);
  }

  drawText(text: string, x: number, y: number, font: Font, color: string, halo?: string): void {
    const { context } = this;
    if (font !== this.font) context.font = toCssFont((this.font = font));
    if (halo) {
      context.strokeStyle = halo;
      context.lineWidth = 4;
      context.strokeText(text, x, y);
    }
    context.fillStyle = color;
    context.fillText(text, x, y);
  }
}

export class SvgBackend implements RenderBackend {
  opacity = 1;
  private readonly root: Element;

  constructor({ x, y, width, height }: Rect) {
    const viewBox = `${x} ${y} ${width} ${height}`;
    const style = { "font-family": FONT, "stroke-linejoin": "round" };
    this.root = createSvgElement("svg", { viewBox, width, height, ...style });
  }

  drawPath(d: string, { fill = "none", stroke, width, isDashed }: Style): void {
    const dashes = isDashed ? DASHES.join(" ") : undefined;
    const outline = { stroke, "stroke-width": width, "stroke-dasharray": dashes };
    this.appendElement("path", { d, fill, ...outline });
  }

  fillRect({ x, y, width, height }: Rect, fill: string): void {
    this.appendElement("rect", { x, y, width, height, fill });
  }

  drawText(
    text: string,
    x: number,
    y: number,
    { size, weight }: Font,
    fill: string,
    halo?: string,
  ) {
    const outline = halo ? { stroke: halo, "stroke-width": 4, "paint-order": "stroke" } : {};
    const attributes = { x, y: y + 0.33 * size, fill, "font-size": size, "font-weight": weight };
    const element = this.appendElement("text", { ...attributes, ...outline });
    // XML cannot represent these characters.
    element.textContent = text.replace(/[\p{Cc}\p{Cs}\uFFFE\uFFFF]/gu, "\uFFFD");
  }

  toString(): string {
    return new XMLSerializer().serializeToString(this.root);
  }

  private appendElement(tag: string, attributes: Attributes): Element {
    const opacity = this.opacity < 1 ? this.opacity : undefined;
    return this.root.appendChild(createSvgElement(tag, { ...attributes, opacity }));
  }
}

type Attributes = Record<string, string | number | undefined>;

function createSvgElement(tag: string, attributes: Attributes): Element {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, String(value));
  }
  return element;
}
