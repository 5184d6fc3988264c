// While the widget's kernel is there, this shows the widget and hides its saved form.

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
      const lost = kernel?.isDisposed || ["restarting", "autorestarting", "dead"].includes(kernel?.status);
      if (lost) own.comm_live = false;
    };
    const signals = [kernel?.statusChanged, kernel?.disposed];
    signals.forEach((signal) => signal?.connect(look));
    const show = () => own.comm_live || sign.remove();
    model.on("comm_live_update", show);
    if (kernel === null || kernel?.hasComm?.(own.model_id) === false) own.comm_live = false;
    show();
    return () => signals.forEach((signal) => signal?.disconnect(look));
  },
};
