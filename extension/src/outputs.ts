/** Reads what gpulab has left in a notebook's outputs, of any version. */

import { CodeCell } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";

import { type Output, type Reading, readRecord, recordOf } from "./records";
import { readVersion1 } from "./version1";

export const codeCells = (notebook: NotebookPanel): CodeCell[] =>
  notebook.content.widgets.filter((cell) => cell instanceof CodeCell);

export const outputsOf = ({ model }: CodeCell): Output[] =>
  Array.from({ length: model.outputs.length }, (_, i) => model.outputs.get(i));

export function readCells(cells: CodeCell[]): Reading {
  const readings = cells.flatMap((cell) => {
    const outputs = outputsOf(cell);
    if (!outputs.some(({ metadata }) => metadata.gpulab)) {
      return outputs.map((output) => readVersion1(output, cell, cells));
    }
    return outputs.flatMap((output) => recordOf(output) ?? []).map((record) => readRecord(record, cell, cells));
  });
  return {
    results: readings.flatMap(({ results }) => results),
    problems: readings.flatMap(({ problems }) => problems),
  };
}

/** Calls `update` soon after any change to the notebook, once for a burst of them. */
export function whenChanged(notebook: NotebookPanel, update: () => void): void {
  let timer: number | undefined;
  const soon = () => {
    timer ??= window.setTimeout(() => {
      timer = undefined;
      if (!notebook.isDisposed) update();
    }, 200);
  };
  notebook.context.model.contentChanged.connect(soon);
  notebook.content.cellInViewportChanged.connect(soon);
  void notebook.context.ready.then(soon);
}
