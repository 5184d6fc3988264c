/** Looks after the saved forms of views. gpulab/notebook/outputs.py makes them. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";

import { codeCells, outputsOf, whenChanged } from "./outputs";
import { recordOf } from "./records";
import { isOldWidget } from "./version1";

const WIDGET = "application/vnd.jupyter.widget-view+json";
const GONE = "The live view wasn't saved. Run the cell again for it.";

const watched = new WeakSet<Element>();

/** Keeps `text` in the place of a widget that isn't there, whatever its renderer writes. */
function standIn(node: Element, text: string): void {
  const look = () => {
    if (!node.querySelector(".lm-Widget") && node.textContent !== text) node.textContent = text;
  };
  watched.add(node);
  node.classList.add("gpulab-stand-in");
  new MutationObserver(look).observe(node, { childList: true });
  look();
}

function hideWidgetErrors(notebook: NotebookPanel): void {
  for (const cell of codeCells(notebook)) {
    outputsOf(cell).forEach((output, i) => {
      const node = cell.outputArea?.widgets[i]?.node.querySelector(".jp-OutputArea-output");
      if (!node || watched.has(node) || !(WIDGET in output.data)) return;
      // Version 1 has no saved form to say it.
      if (output.metadata.gpulab) standIn(node, "");
      else if (isOldWidget(output)) standIn(node, GONE);
    });
  }
}

/** JupyterLab forgets display ids when the page is reloaded, and would drop the update. */
function applyUpdate(notebook: NotebookPanel, message: KernelMessage.IMessage): void {
  if (!KernelMessage.isUpdateDisplayDataMsg(message)) return;
  const { data, metadata } = message.content;
  const record = recordOf({ metadata } as never);
  if (!record) return;
  for (const cell of codeCells(notebook)) {
    outputsOf(cell).forEach((output, i) => {
      const old = recordOf(output);
      if (old?.display_id === record.display_id && old.time_s !== record.time_s) {
        cell.model.outputs.set(i, { output_type: "display_data", data, metadata });
      }
    });
  }
}

export const saved: JupyterFrontEndPlugin<void> = {
  id: "gpulab:saved",
  description: "Keeps the saved forms of gpulab's views up to date, and hides dead widgets' errors.",
  autoStart: true,
  requires: [INotebookTracker],
  activate(_, tracker: INotebookTracker) {
    tracker.widgetAdded.connect((_, notebook) => {
      whenChanged(notebook, () => hideWidgetErrors(notebook));
      notebook.sessionContext.iopubMessage.connect((_, message) => applyUpdate(notebook, message));
    });
  },
};
