/** The state of the ops in one notebook's kernel. The peer is `ortlab.lab.jupyter_comm`. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { clearDiagnostics, type Diagnostic, showDiagnostics } from "./diagnostics";
import { loadSnapshot, saveSnapshot } from "./snapshots";

export interface OpKernel {
  name: string;
  language: string;
  cell: string | null;
  isOnGpu: boolean;
  isCurrent: boolean;
  build: "interpreted" | "built" | "stale" | "unbuilt";
  specializations: string[];
  check: { failure: string | null; isStale: boolean } | null;
  timing: { text: string; case: string; isStale: boolean } | null;
}

export interface Op {
  key: string;
  name: string;
  domain: string;
  version: number;
  signature: string;
  cell: string | null;
  isTuned: boolean;
  /** Why its CUDA kernels cannot run, if they cannot. */
  unavailableReason: string;
  kernels: OpKernel[];
  compileErrors: { name: string; error: string }[];
}

/** The status of an op's most recent action in the panel. */
export interface ActionStatus {
  kind: "busy" | "done" | "error" | "interrupted";
  text: string;
}

interface Report {
  source: "ortlab";
  ops: Op[];
  diagnostics?: Diagnostic[];
  result?: unknown;
  error?: string;
  isInterrupted?: boolean;
}

/** The request did not run, because a cell before it failed. */
class AbortedError extends Error {}
class InterruptedError extends Error {}

const RESET_STATUSES = ["restarting", "autorestarting", "dead"];

const clients = new WeakMap<NotebookPanel, KernelClient>();

export function getKernelClient(shell: JupyterFrontEnd.IShell, panel: NotebookPanel): KernelClient {
  if (!clients.has(panel)) clients.set(panel, new KernelClient(shell, panel));
  return clients.get(panel)!;
}

export class KernelClient {
  readonly changed = new Signal<this, void>(this);
  ops: Op[] = [];
  readonly actionStatuses = new Map<string, ActionStatus>();
  /** The cells that are running or queued, by the id of their request. */
  readonly pendingCells = new Map<string, string>();
  /** Whether the kernel has yet to confirm `ops`, which may be out of date. */
  isWaiting = false;
  /** Settles when the last requested kernel template has been inserted. */
  pendingInsertion: Promise<unknown> = Promise.resolve();
  private refreshCount = 0;

  constructor(
    readonly shell: JupyterFrontEnd.IShell,
    readonly panel: NotebookPanel,
  ) {
    const session = panel.sessionContext;
    session.kernelChanged.connect((_, { oldValue }) => {
      oldValue?.anyMessage.disconnect(this.onKernelMessage, this);
      this.attachKernel();
    });
    session.statusChanged.connect((_, status) => {
      if (!RESET_STATUSES.includes(status)) return;
      this.resetState();
      if (this.kernel) saveSnapshot(this.kernel.id, []);
    });
    session.connectionStatusChanged.connect((_, status) => {
      if (status === "connected" && this.ops.length) void this.refreshState();
      this.changed.emit();
    });
    panel.context.pathChanged.connect(() => this.changed.emit());
    this.attachKernel();
  }

  get kernel(): Kernel.IKernelConnection | undefined {
    return this.panel.sessionContext.session?.kernel ?? undefined;
  }

  /** Calls a request method of the kernel's `PanelService`. It is queued behind running cells. */
  async request<T>(method: string, parameters: object = {}): Promise<T> {
    const report = await this.sendRequest(method, parameters);
    if (!report) throw new Error("This kernel has not imported ortlab.");
    if (report.isInterrupted) throw new InterruptedError();
    if (report.error !== undefined) throw new Error(report.error);
    return report.result as T;
  }

  private async sendRequest(method: string, parameters: object): Promise<Report | undefined> {
    if (!this.kernel) throw new Error("This notebook has no kernel.");
    // A JSON string is a valid Python literal. The code imports no module and binds no name.
    const text = JSON.stringify(JSON.stringify({ method, parameters }));
    const modules = '__import__("sys").modules';
    const code = `"ortlab.lab.jupyter_comm" in ${modules} and ${modules}["ortlab.lab.jupyter_comm"].handle_request(${text})`;
    const options = { code, silent: true, store_history: false, stop_on_error: false };
    const { content } = await this.kernel.requestExecute(options).done;
    if (content.status === "ok") return findReport(content);
    // The protocol has two forms of an aborted request.
    if (content.status !== "error" || content.ename === "ExecutionAborted")
      throw new AbortedError("Not run, because a cell before it failed.");
    if (content.ename === "KeyboardInterrupt") throw new InterruptedError();
    throw new Error(`${content.ename}: ${content.evalue}`);
  }

  /** Requests the state of the ops, and is waiting until the kernel replies. */
  private async refreshState(): Promise<void> {
    const refreshIndex = ++this.refreshCount;
    this.isWaiting = true;
    this.changed.emit();
    try {
      const isPython = (await this.kernel?.info)?.language_info.name === "python";
      if (refreshIndex !== this.refreshCount) return; // A later refresh sends the request.
      const report = isPython && (await this.sendRequest("get_state", {}));
      if (refreshIndex !== this.refreshCount) return;
      if (!report) this.updateOps([]); // The kernel has not imported ortlab.
    } catch (error) {
      // Any other error means that the kernel has gone, which resets the state.
      const canRetry = error instanceof AbortedError || error instanceof InterruptedError;
      if (canRetry && refreshIndex === this.refreshCount) void this.refreshState();
      return;
    }
    this.isWaiting = false;
    this.changed.emit();
  }

  /** Runs `action` and tracks its status for `op`. `action` resolves to the final status text. */
  async runAction(op: Op, busyText: string, action: () => Promise<string | null>): Promise<void> {
    const busy: ActionStatus = { kind: "busy", text: busyText };
    this.actionStatuses.set(op.key, busy);
    this.changed.emit();
    const outcome = await action().then(
      (text): ActionStatus | null => (text ? { kind: "done", text } : null),
      (error: Error): ActionStatus =>
        error instanceof InterruptedError
          ? { kind: "interrupted", text: "Interrupted." }
          : { kind: "error", text: error.message },
    );
    if (this.actionStatuses.get(op.key) !== busy) return;
    if (outcome) this.actionStatuses.set(op.key, outcome);
    else this.actionStatuses.delete(op.key);
    this.changed.emit();
  }

  private attachKernel(): void {
    this.resetState();
    if (!this.kernel) return;
    this.kernel.anyMessage.connect(this.onKernelMessage, this);
    // After a reload the kernel may already have ops, and be too busy to report them.
    this.ops = loadSnapshot<Op>(this.kernel.id);
    void this.refreshState();
  }

  private resetState(): void {
    this.ops = [];
    this.isWaiting = false;
    this.refreshCount++;
    this.actionStatuses.clear();
    this.pendingCells.clear();
    this.changed.emit();
  }

  private readonly onKernelMessage = (_: unknown, { msg }: Kernel.IAnyMessageArgs): void => {
    const { header, parent_header, metadata, content } = msg;
    const parent = parent_header as KernelMessage.IHeader;
    if (header.msg_type === "execute_request" && typeof metadata.cellId === "string") {
      this.pendingCells.set(header.msg_id, metadata.cellId);
      clearDiagnostics(this.panel.content, metadata.cellId);
    } else if (header.msg_type === "execute_input" && parent.session !== this.kernel?.clientId) {
      // The report goes only to the client that ran the code, such as a console. A silent request
      // has no `execute_input`, so two clients never trigger each other.
      void this.refreshState();
    } else if (header.msg_type === "execute_reply") {
      const [cell, report] = [this.pendingCells.get(parent.msg_id), findReport(content)];
      this.pendingCells.delete(parent.msg_id);
      if (report) this.updateOps(report.ops);
      if (report?.diagnostics?.length)
        showDiagnostics(this.panel.content, report.diagnostics, cell);
    } else return;
    this.changed.emit();
  };

  /** Discards the action status of each op that a cell has changed. */
  private updateOps(ops: Op[]): void {
    const previous = new Set(this.ops.map((op) => JSON.stringify(op)));
    for (const op of ops) {
      const isBusy = this.actionStatuses.get(op.key)?.kind === "busy";
      if (!isBusy && !previous.has(JSON.stringify(op))) this.actionStatuses.delete(op.key);
    }
    this.ops = ops;
    if (this.kernel) saveSnapshot(this.kernel.id, ops);
  }
}

function findReport(content: object): Report | undefined {
  return (content as { payload?: Report[] }).payload?.find(({ source }) => source === "ortlab");
}
