/** A widget's model whose Python side is a process of the Jupyter server, not a kernel. */
import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";
import type { Model } from "../base/comm";

type Listener = Parameters<Model["on"]>[1];

const CONNECTION_LOST = "The server has stopped reading this file. Reload it.";
const CONNECTION_REFUSED =
  "The server did not open this file. If ortlab was installed while it ran, restart it.";

/** Asks the server to start a spare process. A failure is reported when a tab opens. */
export function prestartViewer(settings: ServerConnection.ISettings): void {
  const url = URLExt.join(settings.baseUrl, "ortlab/prepare");
  ServerConnection.makeRequest(url, { method: "POST" }, settings).catch(() => undefined);
}

export class SocketModel implements Model {
  /** Resolves to the first state that Python sends; rejects if the file cannot be read. */
  readonly initialState: Promise<DataView[]>;
  private readonly socket: WebSocket;
  private hasOpened = false;
  private readonly listeners = new Set<Listener>();
  private readonly pendingIds = new Set(["initialState"]);
  // Without a height, a graph fills its tab.
  private readonly traits: Record<string, unknown> = { selection: [], _colors: null };

  constructor(settings: ServerConnection.ISettings, path: string, signal: AbortSignal) {
    let url = URLExt.join(settings.wsUrl, "ortlab/view", URLExt.encodeParts(path));
    if (settings.appendToken && settings.token)
      url += `?token=${encodeURIComponent(settings.token)}`;
    this.socket = new settings.WebSocket(url);
    this.socket.binaryType = "arraybuffer";
    this.socket.onmessage = ({ data }: MessageEvent<ArrayBuffer>) => {
      const [header, ...buffers] = decodeFrames(data);
      this.dispatchMessage(JSON.parse(new TextDecoder().decode(header)) as { id: string }, buffers);
    };
    this.socket.onopen = () => (this.hasOpened = true);
    this.socket.onclose = () => signal.aborted || this.rejectPending();
    signal.addEventListener("abort", () => {
      // Closing a socket that is still connecting is an error in the console.
      if (this.socket.readyState === WebSocket.CONNECTING)
        this.socket.onopen = () => this.socket.close();
      else this.socket.close();
    });
    this.initialState = new Promise((resolve, reject) =>
      this.listeners.add(({ id, error }, buffers) => {
        if (id === "initialState" && error === undefined) resolve(buffers);
        else if (id === "initialState") reject(new Error(error));
      }),
    );
  }

  get(name: string): unknown {
    return this.traits[name];
  }

  set(name: string, value: unknown): void {
    this.traits[name] = value;
  }

  save_changes(): void {
    this.send({ selection: this.traits.selection });
  }

  send(message: { id?: string; selection?: unknown }): void {
    if (message.id) this.pendingIds.add(message.id);
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify(message));
    else this.rejectPending();
  }

  /** Python never changes a trait here, so there are only messages to listen to. */
  on(event: string, listener: Listener): void {
    if (event === "msg:custom") this.listeners.add(listener);
  }

  off(_event: string, listener: Listener): void {
    this.listeners.delete(listener);
  }

  private dispatchMessage(message: { id: string; error?: string }, buffers: DataView[]): void {
    this.pendingIds.delete(message.id);
    for (const listener of [...this.listeners]) listener(message, buffers);
  }

  private rejectPending(): void {
    const error = this.hasOpened ? CONNECTION_LOST : CONNECTION_REFUSED;
    for (const id of [...this.pendingIds]) this.dispatchMessage({ id, error }, []);
  }
}

/** The inverse of `ortlab_server.framing.encode_frames`. */
function decodeFrames(data: ArrayBuffer): DataView[] {
  const parts = [];
  for (let offset = 0; offset < data.byteLength;) {
    const size = new DataView(data).getUint32(offset, true);
    parts.push(new DataView(data, offset + 4, size));
    offset += 4 + size;
  }
  return parts;
}
