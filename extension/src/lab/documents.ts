/** Models and arrays as documents. */
import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette, showErrorMessage, WidgetTracker } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import {
  ABCWidgetFactory,
  Base64ModelFactory,
  type DocumentRegistry,
  DocumentWidget,
} from "@jupyterlab/docregistry";
import { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import { type Contents, IDefaultDrive } from "@jupyterlab/services";
import * as ui from "@jupyterlab/ui-components";
import { modelIcon, tensorIcon } from "./icons";
import * as notebooks from "./notebooks";
import { prestartViewer } from "./socket";
import { FileTab } from "./tab";

const METADATA_ONLY = "ortlab-unread";
const RELOAD = "ortlab:reload";
const TO_NOTEBOOK = "ortlab:notebook-from-model";
const READ_ONLY_MESSAGE =
  "This tab only shows the file. For a copy, duplicate it in the file browser.";
const FILE_TYPES = [
  { kind: "graph", name: "ONNX Model", extensions: [".onnx", ".rten"], icon: modelIcon },
  { kind: "tensor", name: "NumPy Array", extensions: [".npy", ".npz"], icon: tensorIcon },
] as const;

/** With a null `fileFormat`, JupyterLab does not download the file. */
class MetadataOnlyModelFactory extends Base64ModelFactory {
  override get name(): string {
    return METADATA_ONLY;
  }

  override get fileFormat(): Contents.FileFormat {
    return null;
  }
}

/** JupyterLab would checkpoint a writable file, and Save would truncate it. */
function createReadOnlyProvider(drive: Contents.IDrive) {
  return {
    get: async (path: string) => ({
      ...(await drive.get(path, { content: false })),
      writable: false,
    }),
    save: () => Promise.reject(new Error(READ_ONLY_MESSAGE)),
  };
}

/** A rename updates the context with the server's metadata, in which the file is writable. */
function keepReadOnly(context: DocumentRegistry.Context): void {
  const prototype = Object.getPrototypeOf(context) as DocumentRegistry.Context;
  const get = () => {
    const model = Reflect.get(prototype, "contentsModel", context);
    return model && { ...model, writable: false };
  };
  Object.defineProperty(context, "contentsModel", { get, configurable: true });
}

export const readinessPlugin: JupyterFrontEndPlugin<void> = {
  id: "ortlab:readiness",
  description: "Has the server get ready when the file browser enters a folder with a model.",
  autoStart: true,
  optional: [IDefaultFileBrowser],
  activate(app, browser?: IDefaultFileBrowser) {
    let directory: string | undefined;
    browser?.model.refreshed.connect((model) => {
      const isModel = ({ name }: Contents.IModel) =>
        FILE_TYPES[0].extensions.some((extension) => name.endsWith(extension));
      if (model.path === directory || ![...model.items()].some(isModel)) return;
      directory = model.path;
      prestartViewer(app.serviceManager.serverSettings);
    });
  },
};

export const documentsPlugin: JupyterFrontEndPlugin<void> = {
  id: "ortlab:documents",
  description: "Opens models in the graph view, and arrays in the tensor view.",
  autoStart: true,
  requires: [IDefaultDrive],
  optional: [ILayoutRestorer, ICommandPalette],
  activate(app, drive: Contents.IDrive, restorer?: ILayoutRestorer, palette?: ICommandPalette) {
    const tracker = new WidgetTracker<DocumentWidget<FileTab>>({ namespace: "ortlab" });
    drive.contentProviderRegistry!.register(METADATA_ONLY, createReadOnlyProvider(drive));
    app.docRegistry.addModelFactory(new MetadataOnlyModelFactory());
    for (const type of FILE_TYPES) registerFileType(app, type, tracker);
    void restorer?.restore(tracker, {
      command: "docmanager:open",
      args: ({ context, content }) => ({
        path: context.path,
        factory: FILE_TYPES.find(({ kind }) => kind === content.kind)!.name,
      }),
      name: ({ context }) => context.path,
    });

    // A toolbar button passes the `id` of its tab, which may not be the current widget.
    const findTab = ({ id }: { id?: unknown }) =>
      tracker.find((widget) => widget.id === (id ?? app.shell.currentWidget?.id))?.content;
    app.commands.addCommand(RELOAD, {
      label: ({ id }) => (id ? "" : "Reload the Model or Array"),
      caption: "Read the file again",
      icon: ({ id }) => (id ? ui.refreshIcon : undefined),
      isEnabled: (args) => Boolean(args.id ?? findTab(args)),
      execute: (args) => findTab(args)?.loadFile(),
    });
    app.commands.addCommand(TO_NOTEBOOK, {
      label: "New Notebook for This Model",
      caption: "Make a notebook that loads it, has a stub for each missing op, and profiles it",
      icon: ({ id }) => (id ? ui.notebookIcon : undefined),
      isEnabled: (args) => Boolean(args.id ?? findTab(args)?.kind === "graph"),
      execute: notebooks.withErrorDialog((args) => createModelNotebook(app, findTab(args))),
    });
    for (const command of [TO_NOTEBOOK, RELOAD])
      palette?.addItem({ command, category: notebooks.CATEGORY });
  },
};

function registerFileType(
  app: JupyterFrontEnd,
  { kind, name, extensions, icon }: (typeof FILE_TYPES)[number],
  tracker: WidgetTracker<DocumentWidget<FileTab>>,
): void {
  class Factory extends ABCWidgetFactory<DocumentWidget<FileTab>> {
    protected createNewWidget(context: DocumentRegistry.Context) {
      const content = new FileTab(kind, context, app.serviceManager);
      keepReadOnly(context);
      // JupyterLab's default toolbar throws if its tab is closed just as it is shown.
      const widget = new DocumentWidget({ content, context, toolbar: new ui.Toolbar() });
      widget.id = `ortlab-${Math.random().toString(36).slice(2)}`;
      widget.title.icon = icon;
      widget.addClass("ortlab-document");
      const createButton = (id: string) =>
        new ui.CommandToolbarButton({ commands: app.commands, id, args: { id: widget.id } });
      widget.toolbar.addItem("reload", createButton(RELOAD));
      if (kind === "graph") widget.toolbar.addItem("notebook", createButton(TO_NOTEBOOK));
      // JupyterLab would delete the destination file before the save fails.
      context.saveAs = () => showErrorMessage("Save As", READ_ONLY_MESSAGE);
      notebooks.onCellEvent(content.node, (source) => createModelNotebook(app, content, source));
      context.pathChanged.connect(() => void tracker.save(widget));
      void tracker.add(widget);
      return widget;
    }
  }
  const fileTypes = [`ortlab-${kind}`];
  app.docRegistry.addFileType({
    name: fileTypes[0],
    displayName: name,
    extensions: [...extensions],
    mimeTypes: ["application/octet-stream"],
    fileFormat: "base64",
    icon,
  });
  const options = { modelName: METADATA_ONLY, contentProviderId: METADATA_ONLY, readOnly: true };
  app.docRegistry.addWidgetFactory(
    new Factory({ name, fileTypes, defaultFor: fileTypes, ...options }),
  );
}

/** `opSource` is inserted as a cell after the one that loads the model. */
async function createModelNotebook(
  app: JupyterFrontEnd,
  tab?: FileTab,
  opSource?: string,
): Promise<void> {
  if (tab?.kind !== "graph") return;
  const cells = await tab.request<notebooks.CellSource[]>("generate_notebook");
  if (opSource) cells.splice(1, 0, ["code", opSource]);
  const { path } = tab.context;
  const stem = PathExt.basename(path, PathExt.extname(path));
  await notebooks.createNotebook(app, PathExt.dirname(path), stem, cells);
}
