/** The Ops panel, and the commands that act on a notebook's ops. */
import { ILayoutRestorer, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker } from "@jupyterlab/notebook";
import * as actions from "./actions";
import { getKernelClient, type KernelClient, type Op } from "./kernel_client";
import { CATEGORY, findDefinedNames, insertCell, onCellEvent, withErrorDialog } from "./notebooks";
import { OpsPanel } from "./panel";
import { generateNumpyOp } from "./templates";

type OpAction = (client: KernelClient, op: Op) => unknown;

const SHOW_PANEL = "ortlab:show-ops";

export const opsPlugin: JupyterFrontEndPlugin<void> = {
  id: "ortlab:ops",
  description: "Shows the ops of the current notebook, and inserts cells for them.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILayoutRestorer, ICommandPalette],
  activate(app, tracker: INotebookTracker, restorer?: ILayoutRestorer, palette?: ICommandPalette) {
    const { commands, shell } = app;
    const getCurrentClient = () =>
      tracker.currentWidget ? getKernelClient(shell, tracker.currentWidget) : undefined;
    const isNotebookVisible = () => tracker.currentWidget?.isVisible;
    const panel = new OpsPanel((client) => void withErrorDialog(insertOp)(client));
    shell.add(panel, "left", { rank: 350, type: "Ops" });
    restorer?.add(panel, panel.id);
    tracker.widgetAdded.connect((_, notebook) => attachNotebook(getKernelClient(shell, notebook)));
    tracker.currentChanged.connect(() => panel.setClient(getCurrentClient()));

    const addCommand = (
      command: string,
      label: string,
      canExecute: () => unknown,
      action: () => unknown,
    ) => {
      const isEnabled = () => Boolean(canExecute());
      const execute = withErrorDialog(async () => isEnabled() && (await action()));
      commands.addCommand(command, { label, isEnabled, execute });
      palette?.addItem({ command, category: CATEGORY });
    };
    const countOps = () => getCurrentClient()?.ops.length;
    const canInsertKernel = () => isNotebookVisible() && countOps();
    const addOpCommand = (
      command: string,
      label: string,
      canExecute: () => unknown,
      action: OpAction,
    ) =>
      addCommand(command, label, canExecute, async () => {
        const client = getCurrentClient()!;
        const op = await actions.promptForOp(client, label.replace("…", ""));
        if (op) await action(client, op);
      });
    const showPanel = () => shell.activateById(panel.id);
    const withPanelShown = (action: OpAction) => (client: KernelClient, op: Op) => {
      showPanel();
      return action(client, op);
    };

    addCommand(SHOW_PANEL, "Show the Ops Panel", () => true, showPanel);
    addCommand("ortlab:insert-op", "Insert a NumPy Op", isNotebookVisible, () =>
      insertOp(getCurrentClient()!),
    );
    addOpCommand(
      "ortlab:insert-kernel",
      "Insert a Compiled Kernel…",
      canInsertKernel,
      (client, op) => actions.insertKernel(client, op, "python"),
    );
    addOpCommand("ortlab:insert-c-kernel", "Insert a C Kernel…", canInsertKernel, (client, op) =>
      actions.insertKernel(client, op, "c"),
    );
    addOpCommand("ortlab:check", "Check an Op…", countOps, withPanelShown(actions.checkOp));
    addOpCommand(
      "ortlab:benchmark",
      "Benchmark an Op…",
      countOps,
      withPanelShown(actions.benchmarkOp),
    );
    addOpCommand("ortlab:export", "Export an Op…", countOps, withPanelShown(actions.exportOp));
    commands.addKeyBinding({ command: SHOW_PANEL, keys: ["Alt Shift O"], selector: "body" });
  },
};

function attachNotebook(client: KernelClient): void {
  const { node, content } = client.panel;
  onCellEvent(node, (source, view) => {
    const index = content.widgets.findIndex((cell) => cell.node.contains(view));
    return insertCell(client, source, index < 0 ? undefined : index);
  });
}

/** Uses an unused name, since running the cell would otherwise redefine an op. */
function insertOp(client: KernelClient): Promise<void> {
  const names = new Set([...findDefinedNames(client.panel), ...client.ops.map((op) => op.name)]);
  let name = "MyOp";
  for (let suffix = 2; names.has(name); suffix++) name = `MyOp${suffix}`;
  return insertCell(client, generateNumpyOp(name));
}
