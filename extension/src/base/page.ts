/** Mounts a view in a page written by `ortlab.widgets.html_export`, without Python. */
import { type Channel, decodeMessage, type Mount } from "./channel";
import { mountView } from "./mount";

interface SavedView {
  kind: string;
  initialState: never;
  state: Record<string, unknown>;
  /** For each method that takes an `index`, its replies. */
  replies: Record<string, unknown[]>;
}

async function decompressBase64(base64: string): Promise<Uint8Array> {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

export async function mountPage(views: Record<string, Mount>, parent: HTMLElement): Promise<void> {
  const buffers = await Promise.all(parent.dataset.ortlabSaved!.split(" ").map(decompressBase64));
  const { kind, initialState, state, replies } = decodeMessage<SavedView>(buffers);
  const channel: Channel = {
    isLive: false,
    request: <T>(method: string, parameters?: { index?: number }) =>
      Promise.resolve(replies[method][parameters!.index!] as T),
    get: <T>(name: string) => state[name] as T,
    set: (name, value) => (state[name] = value),
    watch: () => undefined,
  };
  await mountView(views[kind], parent, initialState, channel, new AbortController().signal);
}
