import type { Channel, Mount } from "./channel";
import { h } from "./dom";
import { DisconnectedError } from "./freshness";
import { followHostTheme } from "./theme";
import "./theme.css";

/** Shows `error` in a dismissible banner at the top of the view that contains `element`. */
export function showError(element: HTMLElement, error: unknown): HTMLElement | undefined {
  if (error instanceof DisconnectedError) return undefined;
  const root = element.closest(".ortlab") ?? element;
  root.querySelector(":scope > .ortlab-error")?.remove();
  const banner = h(
    "div.ortlab-error",
    { role: "alert" },
    h("span", error instanceof Error ? error.message : String(error)),
    h("button", { "aria-label": "Dismiss", onclick: () => banner.remove() }, "×"),
  );
  root.prepend(banner);
  return banner;
}

/** A notebook treats an unmodified key as a shortcut, such as deleting the cell. */
function stopUnmodifiedKeys(event: KeyboardEvent): void {
  const isCommand =
    event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
  if (!isCommand) event.stopPropagation();
}

/** Replaces the content of `parent` with a view, whose root gets `data-ortlab-ready` once drawn. */
export async function mountView<InitialState>(
  view: Mount<InitialState>,
  parent: HTMLElement,
  initialState: InitialState,
  channel: Channel,
  signal: AbortSignal,
): Promise<void> {
  const root = h("div.ortlab", { onkeydown: stopUnmodifiedKeys });
  parent.replaceChildren(root);
  followHostTheme(root, signal);
  try {
    const firstFrame = view({ root, initialState, channel, signal });
    const { statusBar } = channel;
    if (statusBar && !root.contains(statusBar)) root.prepend(statusBar);
    await firstFrame;
    root.dataset.ortlabReady = "";
  } catch (error) {
    showError(root, error);
    console.error(error);
  }
}
