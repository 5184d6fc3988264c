/** A button that puts a search's winner into its cell. gpulab/notebook/views/tuning.py is the other end. */

import type { INotebookModel } from "@jupyterlab/notebook";

import { html } from "../shared/dom";
import type { Model, Widget } from "../shared/model";

type Apply = Model<{ cell_id: string; before: string; after: string; launch: string }>;
/** JupyterLab's widget manager knows its notebook. */
type InNotebook = { context?: { model?: Partial<INotebookModel> } };

/** Returns what to tell the user. Text that was typed since the search is never lost. */
async function apply(model: Apply): Promise<string> {
  const cells = (model.widget_manager as InNotebook).context?.model?.cells ?? [];
  const cell = [...cells].find(({ id }) => id === model.get("cell_id"))?.sharedModel;
  if (cell?.getSource() === model.get("before")) cell.updateSource(0, model.get("before").length, model.get("after"));
  if (cell?.getSource() === model.get("after")) return "It is in the cell. Run the cell to use it.";
  const cause = cell ? "The cell has changed since it ran" : "This page doesn't let a widget edit a cell";
  try {
    await navigator.clipboard.writeText(model.get("launch"));
    return `${cause}, so the launch was copied for you to paste.`;
  } catch {
    return `${cause}. Copy the code below.`;
  }
}

export default {
  async render({ model, el }) {
    const outcome = html("small", { role: "status" });
    const onclick = async () => outcome.replaceChildren(await apply(model));
    const button = html("button", { onclick }, "Put the best into the cell");
    el.append(html("div", { class: "gpulab-view gpulab-bar" }, button, outcome));
  },
} satisfies Widget<Apply>;
