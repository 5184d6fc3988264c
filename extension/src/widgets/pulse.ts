/**
 * While the widget's kernel is there, this shows the widget and hides its saved form.
 * gpulab/notebook/outputs.py is the other end.
 */

import type { WidgetView } from "@jupyter-widgets/base";
import type { TabBar } from "@lumino/widgets";

import { html } from "../shared/dom";
import { isLost } from "../shared/kernel";
import { type Model, ownModel, type Widget } from "../shared/model";

type Pulse = Model<{ saved_class: string; view_id: string }>;
type MaybeTabs = WidgetView & { luminoWidget?: { tabBar?: TabBar<unknown> } };

/**
 * A tab bar starts to listen just before it is attached. After a reload, JupyterLab may attach a
 * cell without that notice. Adding a listener that is there already does nothing.
 */
async function wakeTabBar(model: Pulse): Promise<void> {
  const shown = await model.widget_manager.get_model(model.get("view_id"));
  const views: MaybeTabs[] = await Promise.all(Object.values(shown.views ?? {}));
  for (const view of views) {
    const bar = view.luminoWidget?.tabBar;
    for (const type of ["pointerdown", "keydown"]) bar?.node.addEventListener(type, bar);
  }
}

export default {
  async render({ model, el }) {
    const own = await ownModel(model);
    const saved = `.${model.get("saved_class")}`;
    const rule = `${saved}, .jp-OutputArea-child:has(> * > * > ${saved}) { display: none }`;
    const sign = el.appendChild(html("style", { class: "gpulab-live" }, rule));
    el.hidden = true;
    // The widget manager notices a restart that was asked for, but not a crash or a shutdown.
    const { kernel } = model.widget_manager;
    const look = () => {
      if (kernel && (kernel.isDisposed || isLost(kernel.status))) own.comm_live = false;
    };
    const signals = [kernel?.statusChanged, kernel?.disposed];
    signals.forEach((signal) => signal?.connect(look));
    const show = () => own.comm_live || sign.remove();
    model.on("comm_live_update", show);
    if (kernel === null || kernel?.hasComm?.(own.model_id) === false) own.comm_live = false;
    show();
    const listening = new AbortController();
    const wake = ({ target }: Event) => {
      const inTabBar = target instanceof Element && target.closest(".lm-TabBar");
      if (inTabBar && el.parentElement?.contains(target)) void wakeTabBar(model);
    };
    for (const type of ["pointerover", "focusin"]) {
      document.addEventListener(type, wake, { capture: true, signal: listening.signal });
    }
    return () => {
      listening.abort();
      signals.forEach((signal) => signal?.disconnect(look));
    };
  },
} satisfies Widget<Pulse>;
