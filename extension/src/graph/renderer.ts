/** Renders the scene with any backend. */
import type { Theme } from "../base/theme";
import { sumBy } from "../base/util";
import { formatInteger } from "../components/number_format";
import { containsItem, type Item, type Tensor } from "./graph";
import { getCategorySwatch, type Swatch } from "../base/op_colors";
import { normalizeValue } from "./heatmap";
import * as labeling from "./node_label";
import type { NodeLabel } from "./node_label";
import * as palette from "./palette";
import { createRoundedPath, type RenderBackend, type Style } from "./render_backends";
import { type Box, type Edge, type Level, type Rect, rectsOverlap } from "./scene";
import type { State } from "./state";
import { BODY_FONT, measureText, SMALL_FONT, TITLE_FONT } from "./text";

const RADIUS = 5;
const DIMMED_OPACITY = 0.2;
const FRAME_TINT = "#8080800d";
/** Below this scale, text is illegible and is not drawn. */
const MIN_TEXT_SCALE = 0.28;
/** Below this scale, a box is a few pixels high and thousands may be visible. */
const MIN_DETAIL_SCALE = 0.1;
/** Labels and badges extend this far beyond their box. */
const CULLING_MARGIN = 280;

export const inflateRect = ({ x, y, width, height }: Rect, margin: number): Rect => ({
  x: x - margin,
  y: y - margin,
  width: width + 2 * margin,
  height: height + 2 * margin,
});

/** The region of a box that expands or collapses it. */
export function getToggleRect({ x, y }: Rect): Rect {
  return { x, y, width: labeling.TOGGLE_WIDTH + 4, height: labeling.HEADER_HEIGHT };
}

function getItemSwatch(item: Item, state: State, theme: Theme): Swatch {
  const value = state.heatmap?.getIntensity(item);
  if (value !== undefined)
    return palette.getHeatmapSwatch(normalizeValue(value, state.heatmapScale), theme);
  if (item.op && (!state.heatmap || item.op.status === "unimplemented"))
    return palette.getOpSwatch(item.op, theme);
  return { fill: theme.panel, text: theme.text };
}

/** The color of a collapsed box below `MIN_DETAIL_SCALE`. */
export function getLowDetailColor({ item, nodeLabel }: Box, state: State, theme: Theme): string {
  if (state.selected.countInSubtree(item)) return theme.accent;
  if (state.matches?.countInSubtree(item)) return palette.MATCH_COLOR;
  const { fill, text } = getItemSwatch(item, state, theme);
  const isPale = !state.heatmap && text === theme.text;
  const [mainProvider] = nodeLabel!.footer.toSorted((a, b) => b.nodes.length - a.nodes.length);
  return mainProvider?.color ?? (isPale ? palette.getOutlineColor(theme) : fill);
}

/** Whether an edge in the level of `scope` carries a tensor in `consumers` toward its consumers. */
function reachesConsumer({ tensors, to }: Edge, scope: Item, consumers: Map<Tensor, Item[]>) {
  const isDownstream = (consumer: Item) =>
    to ? containsItem(to, consumer) : !containsItem(scope, consumer);
  return tensors.some((tensor) => consumers.get(tensor)?.some(isDownstream));
}

export class Renderer {
  private readonly area: Rect;
  private readonly hasText: boolean;

  constructor(
    private readonly backend: RenderBackend,
    private readonly state: State,
    private readonly theme: Theme,
    area: Rect,
    private readonly scale: number,
  ) {
    this.area = inflateRect(area, CULLING_MARGIN);
    this.hasText = scale >= MIN_TEXT_SCALE;
  }

  /** Yields after each box, where an export may pause. */
  *renderScene(): Generator<void> {
    if (this.scale < MIN_DETAIL_SCALE) this.drawLowDetail();
    else yield* this.drawLevel(this.state.scene.rootLevel, 0, 0, 0);
    this.backend.opacity = 1;
  }

  private drawLowDetail(): void {
    const { backend, state, theme } = this;
    const pixelSize = 1 / this.scale;
    for (const box of state.scene.iterateBoxes(this.area)) {
      const [width, height] = [Math.max(2 * pixelSize, box.width), Math.max(pixelSize, box.height)];
      this.setOpacity(box.item);
      if (box.nodeLabel)
        backend.fillRect({ ...box, width, height }, getLowDetailColor(box, state, theme));
      else backend.fillRect(box, state.selected.has(box.item) ? `${theme.accent}66` : FRAME_TINT);
    }
  }

  private *drawLevel(level: Level, x: number, y: number, depth: number): Generator<void> {
    const { backend, state, theme, area } = this;
    const isVisible = ({ points, closesCycle }: Edge) =>
      closesCycle || (y + points[1] < area.y + area.height && y + points.at(-1)! > area.y);
    const edges = level.edges.filter(isVisible);
    const findEdges = (to?: Map<Tensor, Item[]>) =>
      to?.size ? edges.filter((edge) => reachesConsumer(edge, level.item, to)) : [];
    backend.opacity = state.traced ? DIMMED_OPACITY : 1;
    for (const edge of edges) {
      const color = edge.closesCycle ? theme.error : palette.getEdgeColor(theme);
      this.drawEdge(edge, x, y, color, edge.tensors.length > 1 ? 2 : 1.1);
    }
    backend.opacity = 1;
    for (const edge of findEdges(state.highlightedEdges))
      this.drawEdge(edge, x, y, theme.accent, 2);
    for (const edge of findEdges(state.placement?.copyConsumers))
      this.drawEdge(edge, x, y, palette.getCopyColor(theme), 3.5);
    if (this.hasText) {
      backend.opacity = state.traced ? 0.5 : 1;
      const halo = this.getBackground(depth);
      for (const label of level.labels) {
        if (y + label.y < area.y || y + label.y > area.y + area.height) continue;
        backend.drawText(label.text, x + label.x, y + label.y, SMALL_FONT, theme.muted, halo);
      }
    }
    for (const localBox of level.boxes) {
      const box = { ...localBox, x: x + localBox.x, y: y + localBox.y };
      if (!rectsOverlap(box, area)) continue;
      if (box.level) yield* this.drawFrame(box, box.level, depth + 1);
      else this.drawNodeLabel(box, box.nodeLabel!);
      this.drawHighlights(box);
      yield;
    }
  }

  private drawBox(rect: Rect, radius: number, style: Style): void {
    this.backend.drawPath(createRoundedPath(rect, radius), style);
  }

  private drawEdge(edge: Edge, dx: number, dy: number, stroke: string, minWidth: number): void {
    const { points, hasArrow, closesCycle } = edge;
    let [x, y] = [points[0] + dx, points[1] + dy];
    let path = `M${x} ${y}`;
    for (let index = 2; index < points.length; index += 2) {
      const isTip = hasArrow && index === points.length - 2;
      const [toX, toY] = [points[index] + dx, points[index + 1] + dy - (isTip ? 5 : 0)];
      const middle = (y + toY) / 2;
      if (closesCycle) path += `C${x - 170} ${y + 70} ${toX - 170} ${toY - 70} ${toX} ${toY}`;
      else path += toX === x ? `V${toY}` : `C${x} ${middle} ${toX} ${middle} ${toX} ${toY}`;
      [x, y] = [toX, toY];
    }
    const width = Math.max(minWidth, 0.5 / this.scale);
    this.backend.drawPath(path, { stroke, width, isDashed: closesCycle });
    if (hasArrow && this.hasText)
      this.backend.drawPath(`M${x - 3.5} ${y - 1}h7l-3.5 6z`, { fill: stroke });
  }

  /** Nested frames alternate between two tones. */
  private getBackground(depth: number): string {
    return depth % 2 ? this.theme.panel : this.theme.background;
  }

  private setOpacity(item: Item): void {
    const { traced } = this.state;
    this.backend.opacity = traced && !traced.countInSubtree(item) ? DIMMED_OPACITY : 1;
  }

  private *drawFrame(box: Box, level: Level, depth: number): Generator<void> {
    const { backend, theme } = this;
    const { item } = box;
    const background = this.getBackground(depth);
    backend.opacity = 1;
    // Clip first: a frame can be a hundred screens tall, and dashing its whole outline is slow.
    const y = Math.max(box.y, this.area.y);
    const height = Math.min(box.y + box.height, this.area.y + this.area.height) - y;
    this.drawBox({ ...box, y, height }, RADIUS + 2, {
      fill: background,
      stroke: item.op ? palette.getOpSwatch(item.op, theme).fill : theme.border,
      width: item.op ? 1.5 : 1,
      isDashed: item.kind === "chunk",
    });
    yield* this.drawLevel(level, box.x, box.y, depth);
    this.setOpacity(item);
    this.drawHeader(
      box,
      labeling.getTitle(item),
      labeling.getSubtitle(item),
      theme.text,
      background,
    );
  }

  private drawNodeLabel(box: Box, nodeLabel: NodeLabel): void {
    const { backend, theme } = this;
    const { item } = box;
    const isPort = !item.op && !item.children.length;
    const radius = isPort ? labeling.HEADER_HEIGHT / 2 : RADIUS;
    const swatch = getItemSwatch(item, this.state, theme);
    const hasIssue = this.state.itemsWithIssues.countInSubtree(item) > 0 || item.kind === "missing";
    const isSolidFill = item.op && !this.state.heatmap && swatch.text !== theme.text;
    const paleOutline = item.op ? palette.getOutlineColor(theme) : palette.getEdgeColor(theme);
    const outline = isSolidFill ? swatch.fill : paleOutline;
    const border = { stroke: hasIssue ? theme.error : outline, width: hasIssue ? 2.5 : 1 };
    this.setOpacity(item);
    for (const offset of item.kind === "stack" ? [7, 3.5] : []) {
      const shadow = { ...box, x: box.x + offset, y: box.y - offset };
      this.drawBox(shadow, radius, { fill: theme.background, stroke: outline });
    }
    if (item.op?.status === "custom") {
      const stroke = palette.getOpSwatch(item.op, theme).fill;
      this.drawBox(inflateRect(box, 2.5), radius + 2, { stroke, width: 1.5 });
    }
    const hasBody = nodeLabel.height > labeling.HEADER_HEIGHT && !isPort;
    if (hasBody) this.drawBox(box, radius, { fill: theme.background });
    const headerPath = hasBody
      ? createRoundedPath({ ...box, height: labeling.HEADER_HEIGHT }, radius, 0)
      : createRoundedPath(box, radius);
    backend.drawPath(headerPath, { fill: swatch.fill });
    let left = box.x + labeling.PADDING;
    for (const [category, share] of this.state.heatmap ? [] : nodeLabel.categoryShares) {
      const width = share * (box.width - 2 * labeling.PADDING);
      const y = box.y + box.height - labeling.BAR_HEIGHT - 4;
      const { fill } = getCategorySwatch(category, theme);
      backend.drawPath(`M${left} ${y}h${width}v${labeling.BAR_HEIGHT}h${-width}z`, { fill });
      left += width;
    }
    this.drawFooter(box, nodeLabel);
    const isDashed = item.kind === "chunk" || item.kind === "missing";
    this.drawBox(box, radius, { ...border, isDashed });
    this.drawHeader(box, nodeLabel.title, nodeLabel.subtitle, swatch.text);
    if (!this.hasText) return;
    const tones = {
      error: theme.error,
      custom: palette.getCustomOpColor(theme),
      copy: palette.getCopyColor(theme),
    };
    nodeLabel.rows.forEach((row, index) => {
      const [x, y] = [
        box.x + labeling.PADDING,
        box.y + labeling.HEADER_HEIGHT + 2 + (index + 0.5) * labeling.ROW_HEIGHT,
      ];
      if (row.stub)
        backend.drawPath(`M${x} ${y - 4}h4l4 4l-4 4h-4z`, { fill: palette.getStubColor(row.stub) });
      if (row.key) backend.drawText(row.key, x, y, SMALL_FONT, theme.muted);
      const defaultColor = row.key || row.stub ? theme.text : theme.muted;
      const color = row.tone ? tones[row.tone] : defaultColor;
      backend.drawText(row.text, x + labeling.getIndent(row), y, SMALL_FONT, color);
    });
  }

  /** Each provider gets the width of its name, plus spare width in proportion to its nodes. */
  private drawFooter(box: Box, { footer }: NodeLabel): void {
    const spareWidth = footer.reduce((left, { width }) => left - width, box.width);
    const nodeCount = sumBy(footer, ({ nodes }) => nodes.length);
    const y = box.y + box.height - labeling.FOOTER_HEIGHT;
    let { x } = box;
    for (const [index, { text, color, nodes, width }] of footer.entries()) {
      const remainder = { x, y, width: box.x + box.width - x, height: labeling.FOOTER_HEIGHT };
      const square = index ? `M${x} ${y}h${RADIUS}v${labeling.FOOTER_HEIGHT}h${-RADIUS}z` : "";
      this.backend.drawPath(createRoundedPath(remainder, 0, RADIUS) + square, { fill: color });
      const textY = y + labeling.FOOTER_HEIGHT / 2 + 0.5;
      if (this.hasText)
        this.backend.drawText(text, x + labeling.PADDING, textY, SMALL_FONT, "#ffffff");
      x += width + (spareWidth * nodes.length) / nodeCount;
    }
  }

  private drawHeader(box: Box, title: string, subtitle: string, color: string, halo?: string) {
    if (!this.hasText) return;
    const { backend } = this;
    const y = box.y + labeling.HEADER_HEIGHT / 2 + 0.5;
    let x = box.x + labeling.PADDING;
    if (box.item.children.length) {
      const sign = `M${x + 2.5} ${y - 0.5}h7${box.level ? "" : `m-3.5 -3.5v7`}`;
      const frame = createRoundedPath({ x, y: y - 6.5, width: 12, height: 12 }, 2.5);
      backend.drawPath(frame + sign, { stroke: color });
      x += labeling.TOGGLE_WIDTH - 2;
    }
    backend.drawText(title, x, y, TITLE_FONT, color, halo);
    if (!subtitle) return;
    x += measureText(title, TITLE_FONT);
    backend.drawText(subtitle, x + labeling.PADDING, y, BODY_FONT, color, halo);
  }

  /** Draws rings for the selection and search matches, and badges for subtree totals. */
  private drawHighlights(box: Box): void {
    const { backend, state, theme } = this;
    const { item } = box;
    const radius = item.op || item.children.length ? RADIUS : labeling.HEADER_HEIGHT / 2;
    const ringWidth = Math.max(2.2, 1.5 / this.scale);
    const drawRing = (stroke: string, isDashed: boolean) =>
      this.drawBox(inflateRect(box, 3), radius + 3, { stroke, width: ringWidth, isDashed });
    const matchCount =
      (box.nodeLabel ? state.matches?.countInSubtree(item) : Number(state.matches?.has(item))) ?? 0;
    const value = state.heatmap?.getValue(item);
    this.setOpacity(item);
    if (state.selected.has(item)) drawRing(theme.accent, false);
    else if (box.nodeLabel && state.selected.countInSubtree(item)) drawRing(theme.accent, true);
    else if (matchCount) drawRing(palette.MATCH_COLOR, false);
    if (!this.hasText) return;
    const badges = [
      value !== undefined && state.heatmap!.formatValue(value),
      matchCount && box.nodeLabel && item.children.length && `${formatInteger(matchCount)} found`,
    ];
    const badge = badges.filter(Boolean).join(" · ");
    if (!badge) return;
    const width = measureText(badge, SMALL_FONT) + 10;
    const x = box.x + Math.max(box.width + 8 - width, box.width / 2 + 20);
    const rect = { x, y: box.y - 11, width, height: 14 };
    const stroke = matchCount ? palette.MATCH_COLOR : palette.getEdgeColor(theme);
    this.drawBox(rect, 7, { fill: theme.background, stroke });
    backend.drawText(badge, rect.x + 5, rect.y + 7.5, SMALL_FONT, theme.text);
  }
}
