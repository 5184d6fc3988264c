/** The side panel that lists the current notebook's kernels. */

import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";

import { icon } from "./icon";
import { type Entry, listKernels } from "./listing";
import { codeCells, whenChanged } from "./outputs";
import { html } from "./shared/dom";

function row(shell: JupyterFrontEnd.IShell, notebook: NotebookPanel, entry: Entry): HTMLElement {
  const { name, cell, figures, findings } = entry;
  const verdict = findings ? [...new Set(findings)].join(", ") || "no findings" : "not checked";
  const onclick = () => {
    shell.activateById(notebook.id);
    notebook.content.activeCellIndex = notebook.content.widgets.indexOf(cell);
    void notebook.content.scrollToCell(cell, "start");
  };
  return html(
    "button",
    { onclick },
    html("div", { class: "gpulab-name" }, name),
    ...figures.map((figure) => html("div", {}, figure)),
    html("div", { class: findings?.length ? "gpulab-problem" : "" }, verdict),
  );
}

class KernelList extends Widget {
  constructor(
    private readonly shell: JupyterFrontEnd.IShell,
    private readonly tracker: INotebookTracker,
  ) {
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
    const found = notebook ? listKernels(codeCells(notebook)).map((each) => row(this.shell, notebook, each)) : [];
    if (!found.length) found.push(html("p", {}, "The kernels that a notebook defines appear here."));
    this.node.replaceChildren(html("h2", {}, "GPU kernels"), ...found);
  }
}

export const kernels: JupyterFrontEndPlugin<void> = {
  id: "gpulab:kernels",
  description: "Lists the notebook's GPU kernels with their latest figures.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILayoutRestorer],
  activate(app, tracker: INotebookTracker, restorer: ILayoutRestorer | null) {
    const list = new KernelList(app.shell, tracker);
    app.shell.add(list, "left", { rank: 700 });
    restorer?.add(list, list.id);
    tracker.currentChanged.connect(() => list.update());
    tracker.widgetAdded.connect((_, notebook) => whenChanged(notebook, () => list.update()));
  },
};
