import { type Child, h } from "../base/dom";
import { renderCopyableText } from "./controls";

/**
 * Offers `source` to the host as a new cell, and returns what to show as the result. The JupyterLab
 * extension inserts it below the view that contains `element`; any other host shows the source.
 */
export function deliverCell(element: HTMLElement, source: string): Child[] {
  const options = { detail: source, bubbles: true, cancelable: true };
  return element.dispatchEvent(new CustomEvent("ortlab-cell", options))
    ? renderCopyableText(source)
    : [h("p.ortlab-muted", "The op is in a new cell.")];
}
