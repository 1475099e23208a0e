/** Small controls that the timing and tensor views share. */
import { type Child, h, setChildren } from "../base/dom";
import { showError } from "../base/mount";
import "./components.css";

/** A group of toggle buttons, of which exactly one is pressed. */
export function createToggleGroup<T extends string>(
  label: string,
  options: Partial<Record<T, string>>,
  current: T,
  onSelect: (option: T) => void,
): HTMLElement {
  const buttons = (Object.keys(options) as T[]).map((option) => {
    const onclick = () => {
      for (const other of buttons) other.ariaPressed = String(other === button);
      onSelect(option);
    };
    const button = h(
      "button",
      { "aria-pressed": String(option === current), onclick },
      options[option],
    );
    return button;
  });
  return h("span.ortlab-toggle-group", { role: "group", "aria-label": label }, ...buttons);
}

export function createSelect(
  label: string,
  options: [value: string, text: string][],
  current: string,
  onSelect: (value: string) => void,
): HTMLElement {
  const menu = h(
    "select",
    { "aria-label": label, onchange: () => onSelect(menu.value) },
    ...options.map(([value, text]) => h("option", { value, selected: value === current }, text)),
  );
  return h("label.ortlab-field", h("span.ortlab-muted", label), menu);
}

/** A tooltip that follows the pointer inside its parent element, which must be positioned. */
export class Tooltip {
  readonly element = h("div.ortlab-tooltip", { role: "tooltip", hidden: true });

  show(x: number, y: number, ...content: Child[]): void {
    const { element } = this;
    setChildren(element, ...content);
    Object.assign(element, { hidden: false }).style.left = "0";
    const { clientWidth, clientHeight } = element.parentElement!;
    const getOffset = (position: number, size: number, available: number) =>
      `${Math.max(0, position + 14 + size > available ? position - 14 - size : position + 14)}px`;
    element.style.top = getOffset(y, element.offsetHeight, clientHeight);
    element.style.left = getOffset(x, element.offsetWidth, clientWidth);
  }

  hide(): void {
    this.element.hidden = true;
  }
}

/**
 * Runs one task at a time and keeps only the latest pending one, so that dragging a slider never
 * queues requests in the kernel. `element` is `aria-busy` while a task runs, and has
 * `data-failed` from a failure until a task succeeds.
 */
export function createLatestTaskRunner(element: HTMLElement): (task: () => Promise<void>) => void {
  let next: (() => Promise<void>) | undefined;
  let isRunning = false;
  let banner: HTMLElement | undefined;
  const drainQueue = async () => {
    isRunning = true;
    element.ariaBusy = "true";
    while (next) {
      const task = next;
      next = undefined;
      try {
        await task();
        banner?.remove();
        element.removeAttribute("data-failed");
      } catch (error) {
        banner = showError(element, error);
        element.setAttribute("data-failed", "");
      }
    }
    isRunning = false;
    element.ariaBusy = "false";
  };
  return (task) => {
    next = task;
    if (!isRunning) void drainQueue();
  };
}

/** `text` in a block, with a button that copies it. */
export function renderCopyableText(text: string): Child[] {
  const block = h("pre", text);
  const copyText = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // Only a secure context has the clipboard, and a frame may be denied it.
      getSelection()?.selectAllChildren(block);
      button.textContent = "Press Ctrl+C";
    }
  };
  const button = h("button", { onclick: () => void copyText() }, "Copy");
  return [block, button];
}

/** The coordinates of `event` relative to `element`. */
export function getPointerPosition(element: Element, event: MouseEvent): [number, number] {
  const box = element.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}
