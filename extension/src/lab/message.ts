/** Renders the plain-text messages of ortlab's exceptions and reports as HTML. */
import { type Child, h } from "../base/dom";

const LOCATION = /^ {2}(?:File "(.*)", l|L)ine (\d+.*)$/;
// eslint-disable-next-line no-control-regex -- Matches a terminal's color sequences.
const COLOR_SEQUENCE = /\x1b\[[\d;]*m/g;

/** Text between backticks becomes code. */
export function renderInlineCode(text: string): Child[] {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
}

/**
 * A location becomes a caption over its source line. Other indented lines are data, unless they
 * follow a location, where they are the error itself.
 */
export function renderMessage(text: string): HTMLElement {
  const root = h("div.ortlab-message");
  let codeBlock: HTMLElement | undefined;
  let hasLocation = false;
  for (const line of text.replace(COLOR_SEQUENCE, "").split("\n")) {
    const location = LOCATION.exec(line);
    const indent = hasLocation ? "    " : "  ";
    if (line.startsWith(indent) && !location) {
      if (codeBlock) codeBlock.append("\n");
      (codeBlock ??= root.appendChild(h("pre"))).append(line.slice(indent.length));
      continue;
    }
    codeBlock = undefined;
    if (location) {
      const file = location[1]?.split("/").pop();
      root.append(h("p.ortlab-ops-muted", `${file ? `${file}, line` : "Line"} ${location[2]}`));
      hasLocation = true;
    } else if (line.trim()) root.append(h("p", ...renderInlineCode(line.trim())));
  }
  return root;
}
