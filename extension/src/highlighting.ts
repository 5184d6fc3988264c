/** Highlights a `%%cuda` cell as C++. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";

import { isCuda } from "./definitions";
import { whenChanged } from "./outputs";

const CPP = "text/x-c++src";

function highlight({ content }: NotebookPanel): void {
  for (const { model } of content.widgets.filter((cell) => cell.model.type === "code")) {
    if (isCuda(model.sharedModel.getSource())) model.mimeType = CPP;
    else if (model.mimeType === CPP) model.mimeType = content.codeMimetype;
  }
}

export const highlighting: JupyterFrontEndPlugin<void> = {
  id: "gpulab:highlighting",
  description: "Highlights %%cuda cells as C++.",
  autoStart: true,
  requires: [INotebookTracker],
  activate(_, tracker: INotebookTracker) {
    tracker.widgetAdded.connect((_, notebook) => {
      whenChanged(notebook, () => highlight(notebook));
      // Learning the kernel's language resets every cell's.
      notebook.context.model.metadataChanged.connect(() => setTimeout(() => highlight(notebook)));
    });
  },
};
