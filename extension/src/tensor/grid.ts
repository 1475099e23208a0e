/** Exact values in a table. */
import { h } from "../base/dom";
import { getValueColor, toCssColor } from "./colors";
import type { Grid, Pair, Tensor, Window } from "./types";

export function renderGrid(
  tensor: Tensor,
  window: Window,
  { cells, values, limit }: Grid,
  selected: Pair | null,
  dark: boolean,
  onSelect: (element: Pair) => void,
): HTMLElement {
  const [top, left] = [window.rows[0], window.columns[0]];
  const renderHeader = (axis: number | null, i: number) => h("th", axis === null ? "" : String(i));
  const renderCell = (text: string, i: number, j: number) => {
    const isSelected = selected?.[0] === top + i && selected[1] === left + j;
    const onclick = () => onSelect([top + i, left + j]);
    const element = h("td", { "aria-selected": String(isSelected), title: text, onclick }, text);
    const value = values[i * cells[0].length + j];
    if (!tensor.text)
      element.style.background = toCssColor(getValueColor(value, limit, dark), 0.35);
    return element;
  };
  const head = h("tr", h("th"), ...cells[0].map((_, j) => renderHeader(window.column, left + j)));
  const rows = cells.map((row, i) =>
    h("tr", renderHeader(window.row, top + i), ...row.map((text, j) => renderCell(text, i, j))),
  );
  return h("table", h("thead", head), h("tbody", ...rows));
}
