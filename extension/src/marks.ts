/** Marks errors and findings on the lines that they are about. */

import { StateEffect, StateField } from "@codemirror/state";
import { Decoration, type DecorationSet, EditorView } from "@codemirror/view";
import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import type { CodeMirrorEditor } from "@jupyterlab/codemirror";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";

import { codeCells, readCells, whenChanged } from "./outputs";
import type { Problem } from "./records";

const setMarks = StateEffect.define<DecorationSet>();

const marksField = StateField.define<DecorationSet>({
  create: () => Decoration.none,
  update(old, { docChanged, effects }) {
    return effects.find((effect) => effect.is(setMarks))?.value ?? (docChanged ? Decoration.none : old);
  },
  provide: (field) => EditorView.decorations.from(field),
});

function mark(view: EditorView, problems: Problem[]): void {
  const { doc } = view.state;
  const present = view.state.field(marksField, false);
  if (!problems.length && !present?.size) return;
  if (!present) view.dispatch({ effects: StateEffect.appendConfig.of(marksField) });
  const lines = new Set(problems.map(({ line = 0 }) => line).filter((line) => line >= 1 && line <= doc.lines));
  const ranges = [...lines].map((line) => {
    const here = problems.filter((problem) => problem.line === line);
    const attributes = {
      class: "gpulab-line",
      title: [...new Set(here.map(({ message }) => message))].join("\n"),
      "data-gpulab": [...new Set(here.map(({ kind }) => kind))].join(", "),
    };
    return Decoration.line({ attributes }).range(doc.line(line).from);
  });
  view.dispatch({ effects: setMarks.of(Decoration.set(ranges, true)) });
}

function markNotebook(notebook: NotebookPanel): void {
  const cells = codeCells(notebook);
  const { problems } = readCells(cells);
  for (const cell of cells) {
    const view = (cell.editor as CodeMirrorEditor | null)?.editor;
    if (view) mark(view, problems.filter((problem) => problem.cell === cell));
  }
}

export const marks: JupyterFrontEndPlugin<void> = {
  id: "gpulab:marks",
  description: "Marks gpulab's errors and findings on a cell's own lines.",
  autoStart: true,
  requires: [INotebookTracker],
  activate(_, tracker: INotebookTracker) {
    tracker.widgetAdded.connect((_, notebook) => whenChanged(notebook, () => markNotebook(notebook)));
  },
};
