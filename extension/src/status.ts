/** The status bar item. gpulab/notebook/status.py is the other end. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { INotebookTracker, NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import { IStatusBar } from "@jupyterlab/statusbar";
import { Widget } from "@lumino/widgets";

import { isLost } from "./shared/kernel";

const TARGET = "gpulab.status";
// It imports nothing into a notebook that doesn't use gpulab.
const CONNECT =
  "'gpulab' in __import__('sys').modules and __import__('gpulab.notebook.status', fromlist='_').connect()";

interface Status {
  text: string;
  detail: string;
}

export const status: JupyterFrontEndPlugin<void> = {
  id: "gpulab:status",
  description: "Shows the notebook's device, with the GPU's memory and load.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [IStatusBar],
  activate(_, tracker: INotebookTracker, bar: IStatusBar | null) {
    const known = new WeakMap<Kernel.IKernelConnection, Status>();
    const item = new Widget();
    item.addClass("gpulab-status");
    const kernelOf = (notebook?: NotebookPanel | null) => notebook?.sessionContext.session?.kernel;

    const draw = () => {
      const kernel = kernelOf(tracker.currentWidget);
      const current = kernel ? known.get(kernel) : undefined;
      item.node.textContent = current?.text ?? "";
      item.node.title = current?.detail ?? "";
    };

    const connect = async (notebook?: NotebookPanel) => {
      const kernel = kernelOf(notebook);
      if (!kernel || known.has(kernel) || (await kernel.info).language_info.name !== "python") return;
      kernel.registerCommTarget(TARGET, (comm) => {
        comm.onMsg = ({ content }) => {
          known.set(kernel, content.data as unknown as Status);
          draw();
        };
      });
      kernel.requestExecute({ code: "", silent: true, stop_on_error: false, user_expressions: { CONNECT } });
    };

    bar?.registerStatusItem("gpulab:status", { item, align: "left", rank: 3 });
    tracker.currentChanged.connect(draw);
    tracker.widgetAdded.connect((_, notebook) => {
      notebook.sessionContext.kernelChanged.connect(() => {
        draw();
        void connect(notebook);
      });
      notebook.sessionContext.statusChanged.connect((_, state) => {
        const kernel = kernelOf(notebook);
        if (kernel && isLost(state)) known.delete(kernel);
        draw();
      });
    });
    NotebookActions.executed.connect((_, { notebook }) => {
      void connect(tracker.find((panel) => panel.content === notebook));
    });
  },
};
