/** Shows a saved view's static image where JupyterLab would show "model not found". */
import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { CodeCell } from "@jupyterlab/cells";
import { INotebookTracker, type Notebook } from "@jupyterlab/notebook";
import { h } from "../base/dom";

const WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json";

interface ImageUpdate {
  modelId: string;
  /** A PNG file in base64. */
  image: string;
}

export const staticOutputPlugin: JupyterFrontEndPlugin<void> = {
  id: "ortlab:stills",
  description: "Shows the saved picture of a view whose kernel has ended.",
  autoStart: true,
  requires: [INotebookTracker],
  activate(_app, tracker: INotebookTracker) {
    addEventListener("ortlab-static-image", (event) => {
      const { detail } = event as CustomEvent<ImageUpdate>;
      tracker.forEach(({ content }) => replaceSavedImage(content, detail));
    });
    tracker.widgetAdded.connect((_, { context, content }) => {
      void context.ready.then(() => {
        addStaticImages(content);
        // Moving a cell, or reloading the file, recreates its outputs.
        context.model.cells.changed.connect(() => addStaticImages(content));
      });
    });
  },
};

/** Replaces the image that is saved with each output of a view that has run again. */
function replaceSavedImage(notebook: Notebook, { modelId, image }: ImageUpdate): void {
  for (const cell of notebook.widgets) {
    if (!(cell instanceof CodeCell)) continue;
    const { sharedModel } = cell.model;
    const updateOutputs = sharedModel.updateOutputs.bind(sharedModel) as (
      ...args: unknown[]
    ) => void;
    sharedModel.getOutputs().forEach((output, index) => {
      const data = output.data as Record<string, { model_id?: string } | undefined> | undefined;
      if (data?.[WIDGET_MIME_TYPE]?.model_id !== modelId) return;
      // With any other origin, JupyterLab would render the output again and reset the view.
      const updated = { ...output, data: { ...data, "image/png": image } };
      updateOutputs(index, index + 1, [updated], "silent-change");
      notebook.model!.dirty = true;
    });
  }
}

/** The style sheet shows a static image only while the preceding widget has rendered nothing. */
function addStaticImages(notebook: Notebook): void {
  for (const cell of notebook.widgets) {
    if (!(cell instanceof CodeCell)) continue;
    cell.outputArea.widgets.forEach(({ node }, index) => {
      const data = cell.model.outputs.get(index)?.data;
      const image = data?.[WIDGET_MIME_TYPE] && data["image/png"];
      if (typeof image !== "string" || node.querySelector(":scope > .ortlab-saved")) return;
      node.append(
        h(
          "figure.ortlab-saved",
          h("img", { src: `data:image/png;base64,${image}`, alt: "The view, as it was saved" }),
          h("figcaption", "A saved picture. Run the cell to get the view back."),
        ),
      );
    });
  }
}
