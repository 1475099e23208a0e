/**
 * The only script that is saved with a widget. It loads the bundle over the comm, once per page.
 * Python pushes the bundle and each view's initial state, because a request would be queued behind
 * every cell of a Run All. Only a reloaded page has to request them.
 */
import type * as Views from "../index";
import { type Host, type Model, sendRequest } from "./comm";

interface Bundle {
  views: typeof Views;
  sheet: CSSStyleSheet;
}

interface RenderContext {
  model: Model;
  el: HTMLElement;
  signal: AbortSignal;
  host: Host;
}

type Bundles = Record<string, Promise<Bundle> | undefined>;
const bundles = ((globalThis as { ortlabBundles?: Bundles }).ortlabBundles ??= {});

/** Yields to the event loop so that queued messages are handled first. */
const flushMessages = () => new Promise((resolve) => setTimeout(resolve, 50));

const FIRST_RETRY_MS = 5000;

/** A request can go unanswered while a reloaded page restores its widgets, so it is repeated. */
async function requestWithRetry(model: Model, method: string): Promise<DataView[]> {
  const replies = [];
  for (let delay = FIRST_RETRY_MS; ; delay *= 2) {
    replies.push(sendRequest(model, method));
    const timeout = new Promise<undefined>((resolve) => setTimeout(resolve, delay));
    const reply = await Promise.race([...replies, timeout]);
    if (reply) return reply;
  }
}

async function installBundle([script, style]: DataView<ArrayBufferLike>[]): Promise<Bundle> {
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(new TextDecoder().decode(style));
  document.adoptedStyleSheets.push(sheet);
  const url = URL.createObjectURL(new Blob([script as BlobPart], { type: "text/javascript" }));
  return { views: (await import(url)) as typeof Views, sheet };
}

export default () => {
  let initialState: DataView[] | undefined;
  const getBundleHash = (model: Model) => model.get("_bundle") as string;

  return {
    initialize({ model }: { model: Model }) {
      model.on("msg:custom", (message, buffers) => {
        const { id } = message;
        // The JupyterLab extension stores the image in the cell's output.
        if (id === "staticImage")
          dispatchEvent(new CustomEvent("ortlab-static-image", { detail: message }));
        if (id === "bundle") bundles[getBundleHash(model)] ??= installBundle(buffers);
        if (id === "initialState") initialState = buffers;
      });
    },

    async render({ model, el, signal, host }: RenderContext) {
      const isReady = () => initialState && bundles[getBundleHash(model)];
      const message = document.createElement("div");
      if (!isReady()) await flushMessages();
      if (!isReady()) {
        // There may be no kernel: a saved widget is rendered instead of the output's static image.
        const staticImage = model.get("_static_image") as string;
        message.textContent = "The live view is waiting for the kernel.";
        el.replaceChildren(
          staticImage && Object.assign(new Image(), { src: staticImage }),
          message,
        );
      }
      try {
        if (!bundles[getBundleHash(model)]) {
          const buffers = await requestWithRetry(model, "bundle");
          bundles[getBundleHash(model)] ??= installBundle(buffers);
        }
        const { views, sheet } = await bundles[getBundleHash(model)]!;
        // marimo renders a widget in a shadow root, where the document's styles do not apply.
        const { adoptedStyleSheets } = el.getRootNode() as Partial<DocumentOrShadowRoot>;
        if (!adoptedStyleSheets?.includes(sheet)) adoptedStyleSheets?.push(sheet);
        initialState ??= await requestWithRetry(model, "get_initial_state");
        views.showWidget(el, model, initialState, signal, host);
      } catch (error) {
        message.textContent = String(error);
        el.append(message);
      }
    },
  };
};
