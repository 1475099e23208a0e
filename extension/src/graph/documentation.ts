/** An op's documentation, from the HTML of `widgets/graph/markdown.py`. */
import { type Child, h } from "../base/dom";

const ALLOWED_TAGS = new Set(
  "a blockquote br code h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul".split(
    " ",
  ),
);

/** Copies only text, allowed tags and web links, so nothing that was parsed enters the page. */
function copyNode(node: Node): Child {
  if (!(node instanceof Element) || !ALLOWED_TAGS.has(node.localName)) return node.textContent;
  const href = node.getAttribute("href") ?? "";
  const link = { href, target: "_blank", rel: "noopener noreferrer" };
  const children = [...node.childNodes].map(copyNode);
  return h(node.localName as "a", /^https?:\/\//.test(href) ? link : {}, ...children);
}

export function renderDocumentationHtml(html: string, title?: string): HTMLElement {
  const { body } = new DOMParser().parseFromString(html, "text/html");
  const children = [...body.childNodes].map(copyNode);
  return h("div.ortlab-graph-doc", title && h("b", `${title} `), ...children);
}
