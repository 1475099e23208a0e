/** Connects a view to an anywidget model. Only this module and the loader depend on anywidget. */
import { type Channel, decodeMessage, type Mount } from "./channel";
import { createMessageId, type Host, type Model, sendRequest, waitForMessage } from "./comm";
import { Freshness } from "./freshness";
import { mountView } from "./mount";

/** The `Freshness` of the group that owns each pane. */
const paneFreshness = new WeakMap<HTMLElement, Freshness>();

function createFreshness(model: Model, signal: AbortSignal): Freshness {
  const freshness = new Freshness();
  const updateStale = () => freshness.setStale((model.get("stale") as string | undefined) ?? "");
  model.on("change:stale", updateStale);
  updateStale();
  // After a widget is displayed, `comm_live_update` can only mean a disconnection.
  model.on("comm_live_update", () => freshness.setDisconnected("The kernel has restarted."));
  // A shutdown causes no event on the model.
  const disposed = model.widget_manager?.kernel?.disposed;
  const onShutdown = () => freshness.setDisconnected("The kernel has shut down.");
  disposed?.connect(onShutdown);
  signal.addEventListener("abort", () => disposed?.disconnect(onShutdown));
  return freshness;
}

/** Mounts `view`, and again whenever Python sends a new initialState. */
export function mountWidget(
  view: Mount,
  parent: HTMLElement,
  model: Model,
  initialState: DataView[],
  closeSignal: AbortSignal,
  host?: Host,
): void {
  const isPane = paneFreshness.has(parent);
  const freshness = paneFreshness.get(parent) ?? createFreshness(model, closeSignal);

  const createChannel = (signal: AbortSignal): Channel => ({
    isLive: true,
    statusBar: isPane ? undefined : freshness.element,
    request: async <T>(method: string, parameters?: object) =>
      decodeMessage<T>(await freshness.waitForReply(() => sendRequest(model, method, parameters))),
    get: <T>(name: string) => model.get(name) as T,
    set(name, value) {
      model.set(name, value);
      if (isPane) {
        const id = createMessageId();
        model.set("_update_id", id);
        freshness.waitForUpdate(parent, waitForMessage(model, id));
      }
      if (freshness.isConnected) model.save_changes();
    },
    watch(name, listener) {
      model.on(`change:${name}`, listener);
      signal.addEventListener("abort", () => model.off(`change:${name}`, listener));
    },
    async renderPane(reference, el) {
      paneFreshness.set(el, freshness);
      await (await host!.getWidget(reference)).render({ el, signal });
    },
  });

  let controller: AbortController | undefined;
  const remount = (buffers: DataView[]) => {
    controller?.abort();
    controller = new AbortController();
    const signal = AbortSignal.any([closeSignal, controller.signal]);
    void mountView(view, parent, decodeMessage(buffers), createChannel(signal), signal);
  };
  model.on("msg:custom", ({ id }, buffers) => id === "initialState" && remount(buffers));
  remount(initialState);
}
