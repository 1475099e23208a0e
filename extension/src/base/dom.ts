export type Child = Node | string | false | null | undefined;

type Attributes = Record<string, string | number | boolean | undefined | ((event: never) => void)>;
type Tag = keyof HTMLElementTagNameMap;

/**
 * Creates an element: `h("button.primary", { title: "Run", onclick: run }, "Run")`. The attributes
 * are optional. Strings become text nodes, never markup.
 */
export function h<T extends Tag>(
  selector: T | `${T}.${string}`,
  first?: Attributes | Child,
  ...children: Child[]
): HTMLElementTagNameMap[T] {
  const hasAttributes = first && typeof first === "object" && !(first instanceof Node);
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag as T);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(hasAttributes ? first : {})) {
    if (typeof value === "function")
      element.addEventListener(name.slice(2), value as EventListener);
    else if (value !== undefined && value !== false)
      element.setAttribute(name, value === true ? "" : String(value));
  }
  setChildren(element, !hasAttributes && first, ...children);
  return element;
}

/** Replaces the children of `element`, skipping absent ones. */
export function setChildren(element: Element, ...children: Child[]): void {
  element.replaceChildren(...children.filter((child): child is Node | string => Boolean(child)));
}

/** Calls `listener` initially and after each resize of `element`. */
export function onResize(element: Element, listener: () => void, signal: AbortSignal): void {
  const observer = new ResizeObserver(listener);
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}

/** Sizes a canvas to its CSS box at the screen's resolution, cleared and scaled to CSS pixels. */
export function resetCanvas(canvas: HTMLCanvasElement): CanvasRenderingContext2D {
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const height = Math.round(canvas.clientHeight * devicePixelRatio);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d")!;
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width / devicePixelRatio, height / devicePixelRatio);
  return context;
}

/** Wraps `draw` so that any number of calls cause one run, in the next frame. */
export function throttleToFrame(draw: () => void): () => void {
  let isScheduled = false;
  return () => {
    if (isScheduled) return;
    isScheduled = true;
    requestAnimationFrame(() => {
      isScheduled = false;
      draw();
    });
  };
}

export function downloadBlob(name: string, content: Blob): void {
  const href = URL.createObjectURL(content);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
