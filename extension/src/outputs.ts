/** Reads what gpulab has left in a notebook's outputs. gpulab/notebook/markup.py writes it. */

import { CodeCell } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";

/** An error or a finding. `count` is the execution count of the cell that has the line. */
export interface Problem {
  kind: string;
  message: string;
  count: number;
  line: number;
}

export interface KernelSummary {
  name: string;
  figures: string[];
  /** Null if the kernel wasn't checked. */
  findings: string[] | null;
}

export interface CellReport {
  cell: CodeCell;
  kernels: KernelSummary[];
  problems: Problem[];
}

const PLACE = /^Cell (\d+), line (\d+)(?:: ([^\n]*))?/;
const ERRORS = ["Error", "CompileError", "LaunchError", "DeviceError", "GraphError"];
const SHOWN_FIGURES = /^(CPU time|GPU time|occupancy)/;

function problemAt(place: string, kind: string, message?: string): Problem[] {
  const found = PLACE.exec(place);
  return found ? [{ kind, message: message ?? found[3], count: +found[1], line: +found[2] }] : [];
}

function readHtml(html: string, report: CellReport): void {
  // A parsed document runs no script and loads nothing.
  const page = new DOMParser().parseFromString(html, "text/html");
  const all = (role: string) => [...page.querySelectorAll<HTMLElement>(`[data-gpulab="${role}"]`)];
  const findings = all("finding").map(({ dataset }) => dataset);
  for (const { place, kind, message } of findings) {
    report.problems.push(...problemAt(place ?? "", kind ?? "", message));
  }
  for (const title of all("kernel")) {
    const figures = all("figure").map(({ children }) => [...children].map((part) => part.textContent));
    report.kernels.push({
      name: (title.textContent ?? "").split("[")[0],
      figures: figures.filter(([, label]) => SHOWN_FIGURES.test(label ?? "")).map((f) => f.join(" ")),
      findings: all("verdict").length ? findings.map(({ kind }) => kind ?? "") : null,
    });
  }
}

export function readNotebook(notebook: NotebookPanel): CellReport[] {
  return notebook.content.widgets
    .filter((cell) => cell instanceof CodeCell)
    .map((cell) => {
      const report: CellReport = { cell, kernels: [], problems: [] };
      for (let i = 0; i < cell.model.outputs.length; i++) {
        const { data } = cell.model.outputs.get(i);
        const html = String(data["text/html"] ?? "");
        const error = data["application/vnd.jupyter.error"] as { ename: string; evalue: string } | undefined;
        if (html.includes("data-gpulab")) readHtml(html, report);
        if (error && ERRORS.includes(error.ename)) {
          report.problems.push(...problemAt(error.evalue, error.ename));
        }
      }
      return report;
    });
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
