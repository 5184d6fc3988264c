// A chart is {title, x, y, marks, height?}. An axis is {label?, log?, range, ticks, grid?}, where
// ticks are [place, text]; chart_axes.py adds a range and ticks that a view leaves out. A mark is
// {kind, data, color?, legend?}: `kind` names one of Bokeh's glyphs, and `data` holds its columns
// and perhaps `tip`, the text to show on hover.

const COLORS = ["#3b8bd9", "#f28e2b", "#3fa66b", "#d9534f", "#9c74d4", "#29b1b8", "#b5a02e"];
const ASK_AGAIN_MS = 3000;

// Bokeh is loaded once for the whole page: from the server if the extension says where, and else
// from the first widget's kernel that answers. A page's own Bokeh is left as it was.
function loadBokeh(model) {
  const page = (window.gpulabBokeh ??= {});
  page.loaded ??= new Promise((resolve) => (page.resolve = resolve));
  const load = (src) => {
    const theirs = window.Bokeh;
    delete window.Bokeh;
    const putBack = () => (theirs ? (window.Bokeh = theirs) : delete window.Bokeh);
    const onload = () => {
      window.Bokeh.set_log_level("warn");
      page.resolve(window.Bokeh);
      putBack();
    };
    const onerror = () => {
      putBack();
      page.script = window.gpulabBokehUrl = undefined;
      ask();
    };
    page.script = document.head.appendChild(html("script", { src, onload, onerror }));
  };
  const ask = () => {
    if (page.script || Date.now() - page.asked < ASK_AGAIN_MS) return;
    if (window.gpulabBokehUrl) return load(window.gpulabBokehUrl);
    page.asked = Date.now();
    model.send("bokeh");
  };
  model.on("msg:custom", (_, [source]) => {
    if (!page.script) load(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
  });
  ask();
  if (!page.script) setTimeout(ask, ASK_AGAIN_MS);
  return page.loaded;
}

function plot(Bokeh, chart, ink) {
  const figure = Bokeh.Plotting.figure({
    title: chart.title,
    height: chart.height ?? 210,
    sizing_mode: "stretch_width",
    tools: [],
    toolbar_location: null,
    x_axis_type: chart.x.log ? "log" : "linear",
    y_axis_type: chart.y.log ? "log" : "linear",
    background_fill_color: null,
    border_fill_color: null,
    outline_line_color: null,
    min_border_right: 14,
  });
  figure.title.setv({ text_color: ink, text_font_size: "12px" });
  for (const name of ["x", "y"]) {
    const { label, range, ticks, grid } = chart[name];
    const [axis] = figure[`${name}axes`];
    figure[`${name}_range`] = new Bokeh.Range1d({ start: range[0], end: range[1] });
    axis.setv({
      axis_label: label ?? null,
      axis_label_text_font_style: "normal",
      axis_label_text_font_size: "11px",
      axis_label_text_color: ink,
      major_label_text_color: ink,
      axis_line_color: "#8888",
      major_tick_line_color: "#8888",
      minor_tick_line_color: null,
    });
    axis.ticker = new Bokeh.FixedTicker({ ticks: ticks.map(([place]) => place) });
    axis.major_label_overrides = new Map(
      ticks.map(([place, text]) => [place, new Bokeh.PlainText({ text })]),
    );
    figure[`${name}grid`].ticker = axis.ticker;
    figure[`${name}grid`].grid_line_color = grid ? "#8882" : null;
  }
  const hovered = [];
  for (const { kind, data, color = 0, legend } of chart.marks) {
    const columns = Object.entries(data).filter(([, value]) => Array.isArray(value));
    const source = new Bokeh.ColumnDataSource({ data: Object.fromEntries(columns) });
    const { tip, ...fields } = { ...data };
    for (const [field] of columns) if (field !== "tip") fields[field] = { field };
    const looks = {
      scatter: { size: 9 },
      line: { line_width: 2 },
      step: { line_width: 2, mode: "before" },
      quad: { line_width: 0 },
    }[kind];
    const glyph = figure[kind]({
      ...fields,
      ...looks,
      source,
      color: COLORS[color % COLORS.length],
      ...(legend && { legend_label: legend }),
    });
    if (tip && kind !== "line") hovered.push(glyph);
  }
  figure.add_tools(new Bokeh.HoverTool({ renderers: hovered, tooltips: [["", "@tip"]] }));
  if (chart.marks.some((mark) => mark.legend)) {
    const { legend } = figure;
    figure.center = figure.center.filter((part) => part !== legend);
    figure.right = [legend];
    legend.setv({
      location: "top",
      label_text_color: ink,
      background_fill_color: null,
      border_line_color: null,
    });
  }
  return figure;
}

export default {
  async render({ model, el }) {
    await keepListening(model);
    const row = html("div", { class: "gpulab-charts", style: "display:flex;flex-wrap:wrap;gap:8px" });
    el.append(row);
    let views = [];
    let drawing = loadBokeh(model).then((Bokeh) => ({ Bokeh }));
    const clear = () => views.splice(0).forEach((view) => view.remove());
    const draw = () => {
      drawing = drawing.then(async ({ Bokeh }) => {
        const ink = getComputedStyle(document.body).getPropertyValue("--jp-ui-font-color1") || "#777";
        const charts = model.get("charts");
        clear();
        row.replaceChildren(
          ...charts.map((chart) =>
            html("div", {
              role: "img",
              "aria-label": chart.title,
              style: `flex:1 1 210px;min-width:0;max-width:640px;height:${chart.height ?? 210}px`,
            }),
          ),
        );
        views = await Promise.all(
          charts.map((chart, i) => Bokeh.Plotting.show(plot(Bokeh, chart, ink.trim()), row.children[i])),
        );
        return { Bokeh };
      });
    };
    follow(model, "charts", draw);
    const theme = new MutationObserver(() => setTimeout(draw, 300));
    theme.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
    return () => {
      theme.disconnect();
      clear();
    };
  },
};
