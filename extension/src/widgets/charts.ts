/** A row of plots. `Charts` in gpulab/notebook/views/base.py is the other end. */

import { html, whenThemeChanges } from "../shared/dom";
import { follow, keepListening, type Model, type Widget } from "../shared/model";
import { type Loading, page } from "../shared/page";
import { drawChart, type Drawn, type Library, runScript } from "./charts/bokeh";
import { type Chart, heightOf } from "./charts/chart";

/** `charts` is JSON, and the answer's buffer is Bokeh's script. */
type Charts = Model<{ charts: string }, "bokeh", "bokeh">;

const ASK_AGAIN_MS = 3000;

function newLoading(): Loading {
  let resolve!: Loading["resolve"];
  const loaded = new Promise<Library>((given) => (resolve = given));
  return { loaded, resolve };
}

/**
 * Bokeh is loaded once for the whole page: from the server if the extension says where, and else
 * from the first widget's kernel that answers.
 */
function loadBokeh(model: Charts): Promise<Library> {
  const loading = (page.gpulabBokeh ??= newLoading());
  const load = (src: string) => {
    loading.script = runScript(src, loading.resolve, () => {
      loading.script = page.gpulabBokehUrl = undefined;
      ask();
    });
  };
  const ask = () => {
    if (loading.script || Date.now() - (loading.asked ?? 0) < ASK_AGAIN_MS) return;
    if (page.gpulabBokehUrl) return load(page.gpulabBokehUrl);
    loading.asked = Date.now();
    model.send("bokeh");
  };
  model.on("msg:custom", (_, [source]) => {
    if (!loading.script) load(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
  });
  ask();
  if (!loading.script) setTimeout(ask, ASK_AGAIN_MS);
  return loading.loaded;
}

const placeFor = (chart: Chart): HTMLElement =>
  html("div", {
    role: "img",
    "aria-label": chart.title,
    style: `flex:1 1 210px;min-width:0;max-width:640px;height:${heightOf(chart)}px`,
  });

export default {
  async render({ model, el }) {
    await keepListening(model);
    const row = html("div", { class: "gpulab-charts", style: "display:flex;flex-wrap:wrap;gap:8px" });
    el.append(row);
    let views: Drawn[] = [];
    let drawing = loadBokeh(model);
    const clear = () => views.splice(0).forEach((view) => view.remove());
    const draw = () => {
      drawing = drawing.then(async (library) => {
        const ink = getComputedStyle(document.body).getPropertyValue("--jp-ui-font-color1").trim() || "#777";
        const charts: Chart[] = JSON.parse(model.get("charts"));
        const places = charts.map(placeFor);
        clear();
        row.replaceChildren(...places);
        views = await Promise.all(charts.map((chart, i) => drawChart(library, chart, ink, places[i])));
        return library;
      });
    };
    follow(model, ["charts"], draw);
    const theme = whenThemeChanges(() => setTimeout(draw, 300));
    return () => {
      theme.disconnect();
      clear();
    };
  },
} satisfies Widget<Charts>;
