/** The subset of anywidget's model interface that the views use. */
export interface Model {
  get(name: string): unknown;
  set(name: string, value: unknown): void;
  save_changes(): void;
  send(message: object): void;
  on(event: string, listener: Listener): void;
  off(event: string, listener: Listener): void;
  /** Only JupyterLab's manager has a `kernel`. */
  widget_manager?: {
    kernel?: { disposed: Record<"connect" | "disconnect", (slot: () => void) => void> } | null;
  };
}

/** anywidget's interface for rendering one widget inside another. */
export interface Host {
  getWidget(reference: string): Promise<{
    render(options: { el: HTMLElement; signal: AbortSignal }): Promise<void>;
  }>;
}

type Listener = (message: { id: string; error?: string }, buffers: DataView[]) => void;

/** Replies are broadcast to every page that shows the widget, so a counter would not be unique. */
export const createMessageId = () => Math.random().toString(36);

/** Resolves to the buffers of the message from Python that has this `id`. */
export function waitForMessage(model: Model, id: string): Promise<DataView[]> {
  return new Promise((resolve, reject) => {
    const listener: Listener = (message, buffers) => {
      if (message.id !== id) return;
      model.off("msg:custom", listener);
      if (message.error === undefined) resolve(buffers);
      else reject(new Error(message.error));
    };
    model.on("msg:custom", listener);
  });
}

/** Sends one request, and resolves to the buffers of its reply. */
export async function sendRequest(
  model: Model,
  method: string,
  parameters: object = {},
): Promise<DataView[]> {
  const id = createMessageId();
  const reply = waitForMessage(model, id);
  model.send({ id, method, parameters });
  return reply;
}
