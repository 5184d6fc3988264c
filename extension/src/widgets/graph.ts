/** A graph and its run. gpulab/notebook/views/graph.py is the other end. */

import { whenThemeChanges } from "../shared/dom";
import { keepListening, type Widget } from "../shared/model";
import type { GraphModel } from "./graph/state";
import { GraphView } from "./graph/view";

export default {
  async render({ model, el }) {
    await keepListening(model);
    const view = new GraphView(model);
    el.append(view.element);
    const sizes = new ResizeObserver(() => view.redraw());
    const themes = whenThemeChanges(() => view.redraw());
    sizes.observe(view.element);
    return () => {
      view.playing = false;
      sizes.disconnect();
      themes.disconnect();
    };
  },
} satisfies Widget<GraphModel>;
