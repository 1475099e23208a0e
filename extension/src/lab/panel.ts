/** The Ops side panel. */
import { PathExt } from "@jupyterlab/coreutils";
import { Widget } from "@lumino/widgets";
import { type Child, h, setChildren } from "../base/dom";
import * as actions from "./actions";
import { opsIcon } from "./icons";
import type { KernelClient, Op, OpKernel } from "./kernel_client";
import { renderMessage } from "./message";

const BUILD_LABELS = {
  interpreted: ["", "It runs in Python"],
  built: ["built", "Built for"],
  stale: ["stale", "Something that it uses has changed. It is rebuilt when it next runs"],
  unbuilt: ["not built", "It is built when it first runs"],
};
const LANGUAGE_LABELS: Record<string, string | undefined> = {
  numpy: "the op's body",
  python: "Python",
};

export class OpsPanel extends Widget {
  private client?: KernelClient;
  private renderedState = "";
  private readonly list = h("div.ortlab-ops-list");
  private readonly notebookName = h("span.ortlab-ops-notebook");
  private readonly notice = h("p.ortlab-ops-notice", { role: "status" });

  constructor(private readonly insertOp: (client: KernelClient) => void) {
    super();
    this.id = "ortlab-ops";
    this.title.icon = opsIcon;
    this.title.caption = "Ops";
    this.addClass("ortlab-ops");
    Object.assign(this.node, { role: "region", ariaLabel: "Ops", tabIndex: -1 });
    this.node.append(h("h2", "Ops", this.notebookName), this.notice, this.list);
    this.render();
  }

  setClient(client?: KernelClient): void {
    this.client?.changed.disconnect(this.render);
    this.client = client;
    client?.changed.connect(this.render);
    this.renderedState = "";
    this.render();
  }

  protected override onActivateRequest(): void {
    (this.list.querySelector("button") ?? this.node).focus();
  }

  private readonly render = (): void => {
    const { client, list } = this;
    const path = client?.panel.context.path ?? "";
    Object.assign(this.notebookName, { textContent: PathExt.basename(path), title: path });
    this.notice.textContent = client ? describeStaleness(client) : "";
    list.toggleAttribute("data-stale", Boolean(this.notice.textContent));
    const cards = client?.ops.map((op) => renderOp(client, op)) ?? [];
    const content = cards.length ? cards : [this.renderEmptyState()];
    // Most cells change no op; rendering again would cancel a text selection or a click.
    const state = JSON.stringify([client?.ops, content.map((element) => element.textContent)]);
    if (state === this.renderedState) return;
    this.renderedState = state;

    const queryAll = (selector: string) => [...list.querySelectorAll<HTMLElement>(selector)];
    const getKeys = (selector: string) => queryAll(selector).map(({ dataset }) => dataset.key);
    const [focusedKeys, openKeys] = [getKeys(":focus"), getKeys("[open]")];
    setChildren(list, ...content);
    for (const element of queryAll("[data-key]")) {
      if (element instanceof HTMLDetailsElement)
        element.open = openKeys.includes(element.dataset.key);
      if (focusedKeys.includes(element.dataset.key)) element.focus();
    }
  };

  private renderEmptyState(): HTMLElement {
    const { client } = this;
    if (!client) return h("div.ortlab-ops-empty", h("p", "Open a notebook to see its ops."));
    const message = h("p", "This notebook's ops appear here as their cells run.");
    const onclick = () => this.insertOp(client);
    const button = h("button.ortlab-ops-action", { onclick }, "Insert a NumPy op");
    return h("div.ortlab-ops-empty", message, button);
  }
}

function describeStaleness({ kernel, ops, isWaiting }: KernelClient): string {
  const suffix = ops.length ? " This is its last known state." : "";
  if (kernel && ops.length && kernel.connectionStatus !== "connected")
    return `Not connected to the kernel.${suffix}`;
  return isWaiting ? `Waiting for the kernel.${suffix}` : "";
}

function renderOp(client: KernelClient, op: Op): HTMLElement {
  const status = client.actionStatuses.get(op.key);
  const isBusy = status?.kind === "busy";
  // A disabled button would lose the keyboard's focus.
  const createActionButton = (label: string, title: string, action: typeof actions.checkOp) => {
    const attributes = { title, "data-key": `${op.key} ${label}`, "aria-disabled": String(isBusy) };
    const onclick = () => isBusy || void action(client, op);
    return h("button.ortlab-ops-action", { ...attributes, onclick }, label);
  };
  const cases = new Set(op.kernels.flatMap(({ timing }) => timing?.case ?? []));
  return h(
    "section.ortlab-op",
    { "aria-label": op.name },
    h(
      "header",
      h("h3", createCellButton(client, op, op, "op")),
      h("span.ortlab-ops-muted", op.domain, op.version > 1 && ` v${op.version}`),
    ),
    h("div.ortlab-op-signature", ...renderSignature(op.signature)),
    ...(op.kernels.some(({ isOnGpu }) => isOnGpu)
      ? [renderKernelGroup(client, op, "CPU"), renderKernelGroup(client, op, "GPU")]
      : [renderKernelGroup(client, op)]),
    op.unavailableReason && renderError(op, "CUDA cannot run here", op.unavailableReason),
    !op.kernels.length && h("p.ortlab-ops-muted", "It has no kernel yet."),
    op.isTuned && h("p.ortlab-ops-muted", "Tuned: the size of the inputs picks the kernel."),
    cases.size > 0 && h("p.ortlab-ops-muted", `Timed on ${[...cases].join("; ")}`),
    ...op.compileErrors.map(({ name, error }) =>
      h(
        "div.ortlab-op-compile-error",
        renderError(op, `${name} did not compile`, error),
        !op.kernels.some((kernel) => kernel.name === name) && createRemoveButton(client, op, name),
      ),
    ),
    ...op.kernels.map(
      ({ name, check }) =>
        check?.failure &&
        !check.isStale &&
        renderError(op, `${name} fails the check`, check.failure),
    ),
    h(
      "div.ortlab-op-actions",
      createActionButton("Check", "Compare each kernel with the reference", actions.checkOp),
      createActionButton("Benchmark", "Time the kernels on generated inputs", actions.benchmarkOp),
      createActionButton("Export", "Write the current kernel as a library", actions.exportOp),
    ),
    status?.text &&
      h(
        `div.ortlab-op-note.ortlab-op-${status.kind}`,
        { role: status.kind === "error" ? "alert" : "status" },
        renderMessage(status.text),
        isBusy && createStopButton(client, op),
      ),
  );
}

function createStopButton(client: KernelClient, op: Op): HTMLElement {
  const onclick = () => void client.kernel?.interrupt();
  const attributes = { title: "Interrupt the kernel", "data-key": `${op.key} stop`, onclick };
  return h("button.ortlab-ops-action", attributes, "Stop");
}

function createRemoveButton(client: KernelClient, op: Op, name: string): HTMLElement {
  const onclick = () => void actions.removeKernel(client, op, name);
  const [title, key] = [`Remove ${name}`, `${op.key} remove ${name}`];
  const attributes = { title, "aria-label": title, "data-key": key, onclick };
  return h("button.ortlab-kernel-remove", attributes, "×");
}

/** Each device has its own current kernel, and so its own radio group. */
function renderKernelGroup(client: KernelClient, op: Op, device?: "CPU" | "GPU"): Child {
  const kernels = op.kernels.filter(({ isOnGpu }) => isOnGpu === (device === "GPU"));
  const label = `The current kernel of ${op.name}${device ? ` on the ${device}` : ""}`;
  if (!kernels.length) return false;
  const heading = device && h("p.ortlab-ops-muted", `On the ${device}`);
  const rows = kernels.map((kernel) => renderKernel(client, op, kernel));
  return h("div", { role: "radiogroup", "aria-label": label }, heading, ...rows);
}

/** Allows line breaks between parameters, but not inside their brackets. */
function renderSignature(text: string): Child[] {
  return text.split(/(?<=[^*],) (?![^[]*\])| (?=->)/).flatMap((part) => [h("span", part), " "]);
}

function createCellButton(client: KernelClient, op: Op, target: Op | OpKernel, kind: string) {
  const { name, cell } = target;
  const onclick = () => void actions.goToDefinition(client, op, cell);
  const key = `${op.key} ${kind} ${name}`;
  return h("button.ortlab-ops-name", { title: "Go to its cell", "data-key": key, onclick }, name);
}

function renderKernel(client: KernelClient, op: Op, kernel: OpKernel): HTMLElement {
  const { name, language, check, timing } = kernel;
  const isRunning = [...client.pendingCells.values()].includes(kernel.cell ?? "");
  const [build, buildTooltip] =
    isRunning && language !== "numpy"
      ? ["building…", "Its cell is running"]
      : BUILD_LABELS[kernel.build];
  const renderResult = (kind: string, isStale: boolean, title: string, text: string) => {
    if (isStale) title += " The code has changed since.";
    return h(`span.ortlab-kernel-${kind}`, { title, "data-stale": isStale }, text);
  };
  return h(
    "div.ortlab-kernel",
    { "data-kernel": name, "data-current": kernel.isCurrent },
    h("input", {
      type: "radio",
      name: `${op.key} ${kernel.isOnGpu}`,
      checked: kernel.isCurrent && (kernel.isOnGpu || !op.isTuned),
      title: `Use ${name}`,
      "aria-label": `Use ${name}`,
      "data-key": `${op.key} use ${name}`,
      // Also fires when checked: the reference then replaces the GPU kernel, and direct calls use
      // the last selected kernel.
      onclick: () => void actions.selectKernel(client, op, name),
    }),
    createCellButton(client, op, kernel, "kernel"),
    timing && renderResult("timing", timing.isStale, `The median on ${timing.case}.`, timing.text),
    h(
      "span.ortlab-kernel-build.ortlab-ops-muted",
      { title: [buildTooltip, ...kernel.specializations].join("\n") },
      LANGUAGE_LABELS[language] ?? language.toUpperCase(),
      build && `, ${build}`,
    ),
    check &&
      (check.failure
        ? renderResult("failed", check.isStale, "It failed its last check.", "✗ failed")
        : renderResult("passed", check.isStale, "It passed its last check.", "✓ passed")),
    language !== "numpy" && createRemoveButton(client, op, name),
  );
}

function renderError(op: Op, summary: string, text: string): HTMLElement {
  const key = `${op.key} ${summary}`;
  return h(
    "details.ortlab-op-failure",
    { "data-key": key },
    h("summary", { "data-key": `${key} summary` }, summary),
    renderMessage(text),
  );
}
