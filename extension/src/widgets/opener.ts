/** Makes findings open Values. gpulab/notebook/views/leads.py is the other end. */

import { html } from "../shared/dom";
import { type Model, ownModel, setTrait, type Widget } from "../shared/model";
import { page } from "../shared/page";

interface State {
  token: string;
  /** A lead's number, and a time, so that a second click on it is a change too. */
  clicked: number[];
}

export default {
  async render({ model, el }) {
    const own = `[data-gpulab-opener="${model.get("token")}"]`;
    // The findings are static HTML, whose buttons show only while there is a kernel to answer.
    const rules = `${own} { cursor: pointer } ${own}:hover { background: #8881 } ${own} button { display: inline !important }`;
    const sign = el.appendChild(html("style", {}, rules));
    el.hidden = true;
    const widget = await ownModel(model);
    const look = () => widget.comm_live || sign.remove();
    model.on("comm_live_update", look);
    look();
    const listening = new AbortController();
    const open = ({ target }: Event) => {
      const finding = target instanceof Element && target.closest<HTMLElement>(own);
      const selecting = finding && getSelection()?.containsNode(finding, true) && String(getSelection());
      if (!finding || selecting || !sign.isConnected) return;
      page.gpulabWantsFocus = true;
      setTrait(model, "clicked", [Number(finding.dataset.gpulabLead), Date.now()]);
    };
    document.addEventListener("click", open, { signal: listening.signal });
    return () => listening.abort();
  },
} satisfies Widget<Model<State>>;
