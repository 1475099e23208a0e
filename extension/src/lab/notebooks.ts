/** Notebook creation and cell insertion. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { showErrorMessage } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Contents } from "@jupyterlab/services";

export const CATEGORY = "ortlab";

export type CellSource = [type: "code" | "markdown", source: string];

export interface OpenNotebook {
  readonly shell: JupyterFrontEnd.IShell;
  readonly panel: NotebookPanel;
}

/** The notebook's functions, and its `%%kernel` cells as "Op.name", whether or not they have run. */
export function findDefinedNames(panel: NotebookPanel): string[] {
  const text = panel.content.widgets.map(({ model }) => model.sharedModel.getSource()).join("\n");
  const matches = text.matchAll(/\bdef\s+(\w+)|^%%kernel +(\S+)(?:.*--name[ ="']+(\w+))?/gm);
  return [...matches].map(([, name, op, kernel = "c"]) => name ?? `${op}.${kernel}`);
}

/** JupyterLab only logs an error that a command throws. */
export function withErrorDialog<T>(action: (argument: T) => Promise<unknown>) {
  return (argument: T) =>
    action(argument).catch((error: Error) => showErrorMessage("ortlab", error));
}

/** Handles the `ortlab-cell` events of the views inside `element`. */
export function onCellEvent(
  element: Element,
  listener: (source: string, view: Node) => Promise<unknown>,
): void {
  element.addEventListener("ortlab-cell", (event) => {
    event.preventDefault();
    event.stopPropagation();
    const { detail, target } = event as CustomEvent<string>;
    void withErrorDialog((source: string) => listener(source, target as Node))(detail);
  });
}

/** Creates and opens `stem`.ipynb in `directory`, with a numeric suffix if that file exists. */
export async function createNotebook(
  app: JupyterFrontEnd,
  directory: string,
  stem: string,
  cells: CellSource[],
): Promise<void> {
  const { contents, kernelspecs } = app.serviceManager;
  const { path: untitled } = await contents.newUntitled({ path: directory, type: "notebook" });
  const content = {
    nbformat: 4,
    nbformat_minor: 5,
    metadata: {},
    cells: cells.map(([cell_type, source], index) => ({
      id: `cell-${index}`,
      cell_type,
      source,
      metadata: {},
      ...(cell_type === "code" && { outputs: [], execution_count: null }),
    })),
  };
  await contents.save(untitled, { type: "notebook", format: "json", content });

  const entries = (await contents.get(directory)).content as Contents.IModel[];
  const existingNames = new Set(entries.map(({ name }) => name));
  let name = `${stem}.ipynb`;
  for (let suffix = 1; existingNames.has(name); suffix++) name = `${stem}${suffix}.ipynb`;
  const { path } = await contents.rename(untitled, PathExt.join(PathExt.dirname(untitled), name));
  const kernel = { name: kernelspecs.specs?.default };
  await app.commands.execute("docmanager:open", { path, factory: "Notebook", kernel });
}

/** Brings the notebook to the front, inserts a code cell below `index`, and focuses it. */
export async function insertCell(
  { shell, panel }: OpenNotebook,
  source: string,
  index = panel.content.activeCellIndex,
): Promise<void> {
  const cell = { cell_type: "code", source, metadata: { trusted: true } };
  shell.activateById(panel.id);
  panel.model!.sharedModel.insertCell(index + 1, cell);
  await goToCell({ shell, panel }, index + 1);
}

export async function goToCell({ shell, panel }: OpenNotebook, index: number): Promise<void> {
  shell.activateById(panel.id);
  const notebook = panel.content;
  notebook.deselectAll();
  notebook.activeCellIndex = index;
  await notebook.scrollToItem(index);
  await notebook.activeCell?.ready;
  notebook.mode = "edit";
  notebook.activeCell?.editor?.focus();
}
