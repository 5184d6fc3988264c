/** The side panel that lists the current notebook's kernels. */

import { ILayoutRestorer, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import type { CodeCell } from "@jupyterlab/cells";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";

import { icon } from "./icon";
import { type KernelSummary, readNotebook, whenChanged } from "./outputs";

function element(tag: string, text: string, className = ""): HTMLElement {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function row(notebook: NotebookPanel, cell: CodeCell, kernel: KernelSummary): HTMLElement {
  const { name, figures, findings } = kernel;
  const verdict = findings ? [...new Set(findings)].join(", ") || "no findings" : "not checked";
  const button = element("button", "");
  button.append(
    element("div", name, "gpulab-name"),
    ...figures.map((figure) => element("div", figure)),
    element("div", verdict, findings?.length ? "gpulab-problem" : ""),
  );
  button.onclick = () => {
    notebook.content.activeCellIndex = notebook.content.widgets.indexOf(cell);
    void notebook.content.scrollToCell(cell, "start");
  };
  return button;
}

/** A row for each name, from the cell that ran last. */
function rows(notebook: NotebookPanel): HTMLElement[] {
  const latest = new Map<string, [CodeCell, KernelSummary]>();
  const order = (cell?: CodeCell) => cell?.model.executionCount ?? 0;
  for (const { cell, kernels } of readNotebook(notebook)) {
    for (const kernel of kernels) {
      if (order(cell) >= order(latest.get(kernel.name)?.[0])) latest.set(kernel.name, [cell, kernel]);
    }
  }
  return [...latest.values()].map(([cell, kernel]) => row(notebook, cell, kernel));
}

class KernelList extends Widget {
  constructor(private readonly tracker: INotebookTracker) {
    super();
    this.id = "gpulab-kernels";
    this.title.icon = icon;
    this.title.caption = "GPU kernels";
    this.addClass("gpulab-kernels");
  }

  protected override onAfterShow(): void {
    this.update();
  }

  protected override onUpdateRequest(): void {
    if (!this.isVisible) return;
    const notebook = this.tracker.currentWidget;
    const found = notebook ? rows(notebook) : [];
    if (!found.length) found.push(element("p", "Run a %%tile cell, and its kernels appear here."));
    this.node.replaceChildren(element("h2", "GPU kernels"), ...found);
  }
}

export const kernels: JupyterFrontEndPlugin<void> = {
  id: "gpulab:kernels",
  description: "Lists the notebook's GPU kernels with their latest figures.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILayoutRestorer],
  activate(app, tracker: INotebookTracker, restorer: ILayoutRestorer | null) {
    const list = new KernelList(tracker);
    app.shell.add(list, "left", { rank: 700 });
    restorer?.add(list, list.id);
    tracker.currentChanged.connect(() => list.update());
    tracker.widgetAdded.connect((_, notebook) => whenChanged(notebook, () => list.update()));
  },
};
