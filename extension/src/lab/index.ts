/** The JupyterLab extension. Each plugin can be disabled by itself. */
import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { EditorExtensionRegistry, IEditorExtensionRegistry } from "@jupyterlab/codemirror";
import { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import { ILauncher } from "@jupyterlab/launcher";
import { diagnosticsField } from "./diagnostics";
import { documentsPlugin, readinessPlugin } from "./documents";
import { createHighlighter } from "./highlight";
import { modelIcon } from "./icons";
import "./lab.css";
import { CATEGORY, createNotebook, withErrorDialog } from "./notebooks";
import { opsPlugin } from "./ops";
import { staticOutputPlugin } from "./static_output";
import { OP_NOTEBOOK } from "./templates";

const editingPlugin: JupyterFrontEndPlugin<void> = {
  id: "ortlab:editing",
  description: "Highlights %%kernel cells, and marks compiler errors.",
  autoStart: true,
  requires: [IEditorExtensionRegistry],
  activate(_app, registry: IEditorExtensionRegistry) {
    registry.addExtension({
      name: "ortlab",
      factory: ({ inline, model }) =>
        inline && (model as { type?: string }).type === "code"
          ? EditorExtensionRegistry.createImmutableExtension([
              createHighlighter(model.sharedModel.getSource()),
              diagnosticsField,
            ])
          : null,
    });
  },
};

const launcherPlugin: JupyterFrontEndPlugin<void> = {
  id: "ortlab:launcher",
  description: "Makes a notebook that starts with an op.",
  autoStart: true,
  optional: [ILauncher, ICommandPalette, IDefaultFileBrowser],
  activate(app, launcher?: ILauncher, palette?: ICommandPalette, browser?: IDefaultFileBrowser) {
    const command = "ortlab:new-notebook";
    app.commands.addCommand(command, {
      label: ({ isPalette }) => (isPalette ? "New Op Notebook" : "Op Notebook"),
      caption: "A notebook that defines an ONNX Runtime op",
      icon: ({ isPalette }) => (isPalette ? undefined : modelIcon),
      execute: withErrorDialog(({ cwd }) =>
        createNotebook(app, (cwd as string) ?? browser?.model.path ?? "", "op", OP_NOTEBOOK),
      ),
    });
    // A card in this category shows `kernelIconUrl` instead of the command's icon.
    const kernelIconUrl = `data:image/svg+xml,${encodeURIComponent(modelIcon.svgstr)}`;
    launcher?.add({ command, category: "Notebook", kernelIconUrl, rank: 1 });
    palette?.addItem({ command, category: CATEGORY, args: { isPalette: true } });
  },
};

export default [
  documentsPlugin,
  readinessPlugin,
  opsPlugin,
  editingPlugin,
  launcherPlugin,
  staticOutputPlugin,
];
