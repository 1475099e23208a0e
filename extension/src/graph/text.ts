/** Text formatting and measurement. */
import { FONT } from "../base/theme";
import { getOrInsert } from "../base/util";
import type { Tensor, Type } from "./graph";

export interface Font {
  size: number;
  weight: number;
}

export const TITLE_FONT: Font = { size: 12.5, weight: 600 };
export const BODY_FONT: Font = { size: 11.5, weight: 400 };
export const SMALL_FONT: Font = { size: 10.5, weight: 400 };

export const toCssFont = ({ size, weight }: Font) => `${weight} ${size}px ${FONT}`;

let measureContext: CanvasRenderingContext2D | undefined;
const widthCache = new Map<Font, Map<string, number>>();

export function measureText(text: string, font: Font): number {
  const fontCache = getOrInsert(widthCache, font, () => new Map());
  if (!fontCache.has(text)) {
    measureContext ??= document.createElement("canvas").getContext("2d")!;
    measureContext.font = toCssFont(font);
    fontCache.set(text, measureContext.measureText(text).width);
  }
  return fontCache.get(text)!;
}

/** Elides the middle of long text, since names differ at their ends. */
export function truncateText(text: string, length: number): string {
  if (text.length <= length) return text;
  const prefixLength = Math.floor((length - 1) / 2);
  return `${text.slice(0, prefixLength)}…${text.slice(prefixLength + 1 - length)}`;
}

const compactFormat = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
export const formatCompact = (count: number) => compactFormat.format(count);

export const formatType = ([element, dims]: Type) =>
  dims ? `${element}[${dims.join(", ")}]` : element || "unknown type";

const abbreviateDtype = (element: string) =>
  element.replace(/^(b?f|[ui])(?:loat|int|nt)(?=\d)/, "$1");

export function formatShortType([element, dims]: Type): string {
  const sizes = dims?.map((dim) => String(dim).replace(/(?<=.)_(size|length|len)$/, ""));
  const shape = sizes && (sizes.map((size) => truncateText(size, 16)).join("×") || "scalar");
  return truncateText(`${abbreviateDtype(element)} ${shape ?? ""}`.trim(), 48);
}

/** Exporters name a tensor `/scope/Op_output_0`. */
export const formatShortName = (tensor: Tensor) =>
  truncateText(tensor.name.replace(/^\/|_output_0$/g, ""), 30);
