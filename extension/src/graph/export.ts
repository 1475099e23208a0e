/** Exports the whole scene, with its current expanded scopes, as SVG or PNG. */
import { h } from "../base/dom";
import { runTimeSliced } from "../base/scheduler";
import { CanvasBackend, type RenderBackend, SvgBackend } from "./render_backends";
import { inflateRect, Renderer } from "./renderer";
import type { Rect } from "./scene";
import type { Viewport } from "./viewport";

/** Browser limits on canvas size. */
const MAX_CANVAS_SIDE = 16_000;
const MAX_CANVAS_PIXELS = 64e6;

const getPageBounds = (viewport: Viewport) => inflateRect(viewport.state.scene.bounds, 20);

function renderPage(backend: RenderBackend, { state, theme }: Viewport, page: Rect, scale: number) {
  backend.fillRect(page, theme.background);
  return runTimeSliced(new Renderer(backend, state, theme, page, scale).renderScene());
}

export async function exportSvg(viewport: Viewport): Promise<Blob> {
  const page = getPageBounds(viewport);
  const backend = new SvgBackend(page);
  await renderPage(backend, viewport, page, 1);
  return new Blob([backend.toString()], { type: "image/svg+xml" });
}

export async function exportPng(viewport: Viewport): Promise<Blob> {
  const page = getPageBounds(viewport);
  const { width, height } = page;
  const scale = Math.min(
    2,
    MAX_CANVAS_SIDE / Math.max(width, height),
    Math.sqrt(MAX_CANVAS_PIXELS / (width * height)),
  );
  if (scale < 0.5)
    throw new Error("The graph is too large for a legible PNG. Fold some scopes, or export SVG.");
  const size = { width: Math.floor(width * scale), height: Math.floor(height * scale) };
  const canvas = h("canvas", size);
  const context = canvas.getContext("2d")!;
  context.scale(scale, scale);
  context.translate(-page.x, -page.y);
  await renderPage(new CanvasBackend(context), viewport, page, scale);
  return new Promise((resolve, reject) => {
    canvas.toBlob((blob) => (blob ? resolve(blob) : reject(new Error("PNG encoding failed."))));
  });
}
