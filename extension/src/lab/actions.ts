/** The actions on an op, shared by the panel and the command palette. */
import { Dialog, InputDialog, showDialog } from "@jupyterlab/apputils";
import type { KernelClient, Op } from "./kernel_client";
import { findDefinedNames, goToCell, insertCell } from "./notebooks";

export function checkOp(client: KernelClient, op: Op): Promise<void> {
  return client.runAction(op, "Checking…", () => client.request("check_op", { op: op.key }));
}

export function benchmarkOp(client: KernelClient, op: Op): Promise<void> {
  return client.runAction(op, "Timing…", () => client.request("benchmark_op", { op: op.key }));
}

export function selectKernel(client: KernelClient, op: Op, kernel: string): Promise<void> {
  return client.runAction(op, `Switching to ${kernel}…`, () =>
    client.request("select_kernel", { op: op.key, kernel }),
  );
}

export async function removeKernel(client: KernelClient, op: Op, kernel: string): Promise<void> {
  return client.runAction(op, `Removing ${kernel}…`, async () => {
    await client.request("remove_kernel", { op: op.key, kernel });
    return `Removed \`${kernel}\`. Run its cell to define it again.`;
  });
}

export async function exportOp(client: KernelClient, op: Op): Promise<void> {
  const { value: path } = await InputDialog.getText({
    title: `Export ${op.name}`,
    label: "Where to write the library, from the kernel's directory",
    text: `lib${op.name.toLowerCase().replace(/\W/g, "_")}.so`,
    okLabel: "Export",
  });
  if (!path) return;
  await client.runAction(op, "Exporting…", async () => {
    if (await client.request("path_exists", { path })) {
      const buttons = [Dialog.cancelButton(), Dialog.warnButton({ label: "Replace" })];
      const { button } = await showDialog({ title: `Replace ${path}?`, buttons, defaultButton: 0 });
      if (!button.accept) return null;
    }
    return client.request("export_op", { op: op.key, path });
  });
}

export function goToDefinition(client: KernelClient, op: Op, cell: string | null): Promise<void> {
  const index = client.panel.content.widgets.findIndex(({ model }) => model.id === cell);
  if (index >= 0) return goToCell(client, index);
  return client.runAction(op, "", () =>
    Promise.resolve("No cell of this notebook defines it now."),
  );
}

/** Insertions run in sequence, so that each one reserves the name of the one before it. */
export function insertKernel(client: KernelClient, op: Op, language: "python" | "c") {
  const insertTemplate = async () => {
    const parameters = { op: op.key, language, reserved_names: findDefinedNames(client.panel) };
    await insertCell(client, await client.request<string>("generate_template", parameters));
  };
  return (client.pendingInsertion = client.pendingInsertion.then(insertTemplate, insertTemplate));
}

/** Prompts for an op, unless there is only one. */
export async function promptForOp(client: KernelClient, title: string): Promise<Op | undefined> {
  const { ops } = client;
  if (ops.length < 2) return ops[0];
  const items = ops.map(
    ({ name, domain, version }) =>
      `${name} (${domain}${version > 1 ? `, version ${version}` : ""})`,
  );
  const activeCellId = client.panel.content.activeCell?.model.id;
  const defaultIndex = ops.findIndex((op) =>
    [op, ...op.kernels].some(({ cell }) => cell === activeCellId),
  );
  const { value } = await InputDialog.getItem({ title, items, current: Math.max(defaultIndex, 0) });
  return ops[items.indexOf(value ?? "")];
}
