/** Compiler diagnostics as editor decorations. */
import { type Range, StateEffect, StateField, type Text } from "@codemirror/state";
import { Decoration, type DecorationSet, EditorView, WidgetType } from "@codemirror/view";
import type { Cell } from "@jupyterlab/cells";
import type { CodeMirrorEditor } from "@jupyterlab/codemirror";
import type { Notebook } from "@jupyterlab/notebook";
import { h } from "../base/dom";
import { clamp } from "../base/util";
import { renderInlineCode } from "./message";

/** Mirrors `ortlab.errors.Diagnostic`. */
export interface Diagnostic {
  source: string;
  line: number;
  column: number;
  message: string;
}

class MessageWidget extends WidgetType {
  constructor(private readonly text: string) {
    super();
  }

  toDOM(): HTMLElement {
    return h("div.ortlab-diagnostic-message", { role: "note" }, ...renderInlineCode(this.text));
  }
}

const setDiagnostics = StateEffect.define<DecorationSet>();

/** A decoration is removed when its line is edited. */
export const diagnosticsField = StateField.define<DecorationSet>({
  create: () => Decoration.none,
  update(decorations, { effects, changes, docChanged, startState }) {
    for (const effect of effects) if (effect.is(setDiagnostics)) return effect.value;
    if (!docChanged) return decorations;
    const filter = (position: number) => {
      const { from, to } = startState.doc.lineAt(position);
      return !changes.touchesRange(from, to);
    };
    return decorations.update({ filter }).map(changes);
  },
  provide: (field) => EditorView.decorations.from(field),
});

/** Shows each diagnostic in the cell that contains its source, trying `executedCellId` first. */
export function showDiagnostics(
  notebook: Notebook,
  diagnostics: Diagnostic[],
  executedCellId?: string,
): void {
  const isExecuted = (cell: Cell) => Number(cell.model.id === executedCellId);
  let remaining = diagnostics;
  for (const cell of [...notebook.widgets].sort((a, b) => isExecuted(b) - isExecuted(a))) {
    const text = cell.model.sharedModel.getSource();
    const matches = remaining.filter(({ source }) => source.trim() && text.includes(source.trim()));
    remaining = remaining.filter((diagnostic) => !matches.includes(diagnostic));
    if (matches.length) decorateCell(cell, matches);
  }
}

export function clearDiagnostics(notebook: Notebook, id: string): void {
  const cell = notebook.widgets.find(({ model }) => model.id === id);
  if (cell) decorateCell(cell, []);
}

function decorateCell(cell: Cell, diagnostics: Diagnostic[]): void {
  // A cell that has never been visible has no editor yet.
  void cell.ready.then(() => {
    const view = cell.isDisposed ? undefined : (cell.editor as CodeMirrorEditor | null)?.editor;
    if (!view || !(diagnostics.length || view.state.field(diagnosticsField, false)?.size)) return;
    const ranges = diagnostics.flatMap((diagnostic) =>
      createDecorations(view.state.doc, diagnostic),
    );
    view.dispatch({ effects: setDiagnostics.of(Decoration.set(ranges, true)) });
  });
}

function createDecorations(doc: Text, diagnostic: Diagnostic): Range<Decoration>[] {
  const { source, line, column, message } = diagnostic;
  const offset = doc.toString().indexOf(source.trim());
  if (offset < 0) return [];
  const blankLineCount = /^\s*/.exec(source)![0].split("\n").length - 1;
  const lineNumber = doc.lineAt(offset).number + line - 1 - blankLineCount;
  const { from, to, text } = doc.line(clamp(lineNumber, 1, doc.lines));
  // `column` counts code points, and the editor counts UTF-16 units.
  const characters = [...text];
  const prefix = characters.slice(0, Math.min(column, characters.length) - 1).join("");
  const start = column ? prefix.length : text.search(/\S/);
  const token = column ? /^(?:\p{ID_Continue}+|.)/u.exec(text.slice(start))?.[0] : text.trim();
  const underline = Decoration.mark({ class: "ortlab-diagnostic" });
  return [
    Decoration.line({ class: "ortlab-diagnostic-line" }).range(from),
    ...(token ? [underline.range(from + start, from + start + token.length)] : []),
    Decoration.widget({ widget: new MessageWidget(message), block: true, side: 1 }).range(to),
  ];
}
