/** The one place that says whether a view is current, stale, waiting or disconnected. */
import { h, setChildren } from "./dom";

/** A request cannot be answered any more. The status bar reports it, so no banner repeats it. */
export class DisconnectedError extends Error {}

/** One instance serves a view and, if it is a group, all the views in its panes. */
export class Freshness {
  readonly element = h("div.ortlab-freshness");
  /** Never resolves. It rejects when the kernel is lost. */
  readonly disconnected: Promise<never>;
  private reject!: (error: DisconnectedError) => void;
  private disconnection = "";
  private stale = "";
  private pendingCount = 0;
  /** The pane with the latest change that Python has not acknowledged. */
  private changedPane?: { element: HTMLElement };

  constructor() {
    this.disconnected = new Promise((_, reject) => (this.reject = reject));
    this.disconnected.catch(() => undefined);
    this.render();
  }

  get isConnected(): boolean {
    return !this.disconnection;
  }

  setStale(reason: string): void {
    this.stale = reason;
    this.render();
  }

  setDisconnected(cause: string): void {
    this.disconnection ||= `${cause} Run the cell again to reconnect this view.`;
    this.reject(new DisconnectedError(this.disconnection));
    this.render();
  }

  /** Reports waiting until the reply to `send` arrives. After a disconnection, nothing is sent. */
  async waitForReply<T>(send: () => Promise<T>): Promise<T> {
    if (!this.isConnected) return this.disconnected;
    this.pendingCount++;
    this.render();
    try {
      return await Promise.race([this.disconnected, send()]);
    } finally {
      this.pendingCount--;
      this.render();
    }
  }

  /**
   * Marks `pane` as ahead of the other panes, which the style sheet dims, until `acknowledgment`.
   * A host may merge consecutive changes, so only the latest one is certain to be acknowledged.
   */
  waitForUpdate(pane: HTMLElement, acknowledgment: Promise<unknown>): void {
    const change = { element: pane };
    this.setChangedPane(change);
    void acknowledgment.then(() => this.changedPane === change && this.setChangedPane(undefined));
  }

  private setChangedPane(change: typeof this.changedPane): void {
    this.changedPane?.element.removeAttribute("data-ahead");
    this.changedPane = change;
    change?.element.setAttribute("data-ahead", "");
    this.render();
  }

  private render(): void {
    const { element, disconnection, stale } = this;
    const isWaiting = !disconnection && (this.pendingCount > 0 || this.changedPane !== undefined);
    const state = disconnection ? "disconnected" : stale ? "stale" : "current";
    const reason = disconnection || stale;
    element.dataset.state = state;
    setChildren(
      element,
      reason &&
        h(
          "span",
          { role: disconnection ? "alert" : "status" },
          h("b", disconnection ? "Disconnected: " : "Stale: "),
          reason,
        ),
      isWaiting && h("span.ortlab-waiting-label", "Waiting for the kernel…"),
    );
  }
}
