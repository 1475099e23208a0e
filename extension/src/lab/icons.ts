import { LabIcon } from "@jupyterlab/ui-components";

/** The `jp-icon` classes take their colors from the theme. */
function createIcon(name: string, className: string, color: string, path: string): LabIcon {
  const svgstr =
    `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">` +
    `<path class="${className} jp-icon-selectable" fill="${color}" fill-rule="evenodd" d="${path}"/></svg>`;
  return new LabIcon({ name: `ortlab:${name}`, svgstr });
}

const GRAPH_PATH =
  "M2 2h8v6H7v2h10V8h-3V2h8v6h-3v4h-6v3h5v7H6v-7h5v-3H5V8H2zM4 4v2h4V4zM16 4v2h4V4zM8 17v3h8v-3z";
const GRID_PATH = "M3 3h18v18H3zM5 5v4h4V5zM15 5v4h4V5zM10 10v4h4v-4zM5 15v4h4v-4zM15 15v4h4v-4z";

export const opsIcon = createIcon("ops", "jp-icon3", "#616161", GRAPH_PATH);
export const modelIcon = createIcon("model", "jp-icon-brand1", "#1976d2", GRAPH_PATH);
export const tensorIcon = createIcon("tensor", "jp-icon-contrast1", "#4caf50", GRID_PATH);
