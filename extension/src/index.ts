/** The bundle's entry point: mounts a view in a widget or in an exported HTML page. */
import type { Host, Model } from "./base/comm";
import { mountPage } from "./base/page";
import { mountWidget } from "./base/widget";
import { views } from "./views";

export function showWidget(
  parent: HTMLElement,
  model: Model,
  initialState: DataView[],
  signal: AbortSignal,
  host: Host,
): void {
  mountWidget(views[model.get("_kind") as string], parent, model, initialState, signal, host);
}

// An exported page inlines this bundle, so no other script can import it.
const savedViewElement = document.querySelector<HTMLElement>(
  "html.ortlab-page [data-ortlab-saved]",
);
if (savedViewElement) void mountPage(views, savedViewElement);
