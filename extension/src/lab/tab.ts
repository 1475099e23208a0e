/** The content of a file's tab: one of the views, over a socket to the server. */
import type { DocumentRegistry } from "@jupyterlab/docregistry";
import { ServerConnection, type ServiceManager } from "@jupyterlab/services";
import { Widget } from "@lumino/widgets";
import { decodeMessage } from "../base/channel";
import { sendRequest } from "../base/comm";
import { h, throttleToFrame } from "../base/dom";
import { mountWidget } from "../base/widget";
import { views } from "../views";
import { SocketModel } from "./socket";

export class FileTab extends Widget {
  private model?: SocketModel;
  private controller?: AbortController;

  constructor(
    readonly kind: "graph" | "tensor",
    readonly context: DocumentRegistry.Context,
    private readonly services: ServiceManager.IManager,
  ) {
    super();
    this.addClass("ortlab-tab");
    this.node.tabIndex = -1;
    // Deferred: a focus change while the tab has its old label makes JupyterLab undo a rename.
    const reload = throttleToFrame(() => this.model && void this.loadFile());
    context.ready.then(() => {
      context.pathChanged.connect(reload, this);
      context.fileChanged.connect(reload, this);
      this.onAfterShow();
    }, console.warn);
  }

  async loadFile(): Promise<void> {
    if (this.isDisposed) return;
    this.controller?.abort();
    const { signal } = (this.controller = new AbortController());
    this.showMessage("status", `Reading ${this.context.localPath}…`);
    const { serverSettings } = this.services;
    const model = (this.model = new SocketModel(serverSettings, this.context.localPath, signal));
    try {
      const initialState = await model.initialState;
      if (signal.aborted) return;
      mountWidget(views[this.kind], this.node, model, initialState, signal);
      if (document.activeElement === this.node) this.onActivateRequest();
    } catch (error) {
      const isDeleted = !signal.aborted && (await this.isFileDeleted());
      const name = this.context.localPath;
      const text = isDeleted ? `${name} no longer exists.` : (error as Error).message;
      if (!signal.aborted) this.showMessage("alert", text);
    }
  }

  /** A browser does not expose the status of a refused WebSocket. */
  private isFileDeleted(): Promise<boolean> {
    return this.services.contents.get(this.context.path, { content: false }).then(
      () => false,
      (error) => error instanceof ServerConnection.ResponseError && error.response.status === 404,
    );
  }

  async request<T>(method: string): Promise<T> {
    await this.context.ready;
    await this.model!.initialState;
    return decodeMessage<T>(await sendRequest(this.model!, method));
  }

  override dispose(): void {
    this.controller?.abort();
    super.dispose();
  }

  /** A restored tab is loaded lazily, when it first becomes visible. */
  protected override onAfterShow(): void {
    if (!this.model && this.isVisible && this.context.isReady) void this.loadFile();
  }

  protected override onAfterAttach(): void {
    this.onAfterShow();
  }

  protected override onActivateRequest(): void {
    if (this.node.querySelector(":focus")) return;
    (this.node.querySelector<HTMLElement>("[tabindex='0']") ?? this.node).focus();
  }

  private showMessage(role: "status" | "alert", text: string): void {
    if (this.node.querySelector(":focus")) this.node.focus();
    this.node.replaceChildren(h("div.ortlab-tab-message", { role }, text));
  }
}
