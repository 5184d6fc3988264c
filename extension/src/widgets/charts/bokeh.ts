/**
 * Every use of BokehJS, which promises no stable API. They are checked against Bokeh's own types,
 * and tests/test_bokeh_names.py holds them to their meaning in the installed version.
 */

import type * as BokehJS from "@bokeh/bokehjs";

import { html } from "../../shared/dom";
import { type Chart, COLORS, heightOf, type Mark } from "./chart";

type Figure = BokehJS.Plotting.Figure;
type Column = [name: string, values: number[] | string[]];

export type Library = typeof BokehJS;
export interface Drawn {
  remove(): void;
}

/** Runs Bokeh's script, which takes a global name. A page's own Bokeh is left as it was. */
export function runScript(src: string, loaded: (library: Library) => void, failed: () => void): HTMLScriptElement {
  const page: Window & { Bokeh?: Library } = window;
  const theirs = page.Bokeh;
  delete page.Bokeh;
  const finish = () => {
    const ours = page.Bokeh;
    if (theirs) page.Bokeh = theirs;
    else delete page.Bokeh;
    if (!ours) return failed();
    ours.set_log_level("warn");
    loaded(ours);
  };
  return document.head.appendChild(html("script", { src, onload: finish, onerror: finish }));
}

function setAxis(Bokeh: Library, figure: Figure, chart: Chart, name: "x" | "y", ink: string): void {
  const { label, range: [start, end], ticks, grid } = chart[name];
  const ticker = new Bokeh.FixedTicker({ ticks: ticks.map(([place]) => place) });
  figure[`${name}_range`] = new Bokeh.Range1d({ start, end });
  figure[`${name}axes`][0].setv<BokehJS.Axis.Attrs>({
    ticker,
    major_label_overrides: new Map(ticks.map(([place, text]) => [place, new Bokeh.PlainText({ text })])),
    axis_label: label ?? null,
    axis_label_text_font_style: "normal",
    axis_label_text_font_size: "11px",
    axis_label_text_color: ink,
    major_label_text_color: ink,
    axis_line_color: "#8888",
    major_tick_line_color: "#8888",
    minor_tick_line_color: null,
  });
  figure[`${name}grid`].ticker = ticker;
  figure[`${name}grid`].grid_line_color = grid ? "#8882" : null;
}

function addMark(Bokeh: Library, figure: Figure, mark: Mark): BokehJS.GlyphRenderer {
  const columns = Object.entries(mark.data).filter((entry): entry is Column => Array.isArray(entry[1]));
  const common = {
    source: new Bokeh.ColumnDataSource({ data: Object.fromEntries(columns) }),
    color: COLORS[(mark.color ?? 0) % COLORS.length],
    ...(mark.legend && { legend_label: mark.legend }),
  };
  const points = { ...common, x: { field: "x" }, y: { field: "y" } };
  switch (mark.kind) {
    case "scatter":
      return figure.scatter({ ...points, size: 9 });
    case "line":
      return figure.line({ ...points, line_width: 2 });
    case "step":
      return figure.step({ ...points, line_width: 2, mode: "before" });
    case "quad": {
      const [left, right, top, bottom] = (["left", "right", "top", "bottom"] as const).map((field) => {
        const value = mark.data[field];
        return Array.isArray(value) ? { field } : value;
      });
      return figure.quad({ ...common, left, right, top, bottom, line_width: 0 });
    }
  }
}

/** `ink` is the colour of the text. */
export function drawChart(Bokeh: Library, chart: Chart, ink: string, place: HTMLElement): Promise<Drawn> {
  const figure = Bokeh.Plotting.figure({
    title: new Bokeh.Title({ text: chart.title, text_color: ink, text_font_size: "12px" }),
    height: heightOf(chart),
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
  for (const name of ["x", "y"] as const) setAxis(Bokeh, figure, chart, name, ink);
  const renderers = chart.marks.flatMap((mark) => {
    const renderer = addMark(Bokeh, figure, mark);
    return mark.data.tip && mark.kind !== "line" ? [renderer] : [];
  });
  figure.add_tools(new Bokeh.HoverTool({ renderers, tooltips: [["", "@tip"]] }));
  if (chart.marks.some((mark) => mark.legend)) {
    const { legend } = figure;
    figure.center = figure.center.filter((part) => part !== legend);
    figure.right = [legend];
    legend.setv<BokehJS.Legend.Attrs>({
      location: "top",
      label_text_color: ink,
      background_fill_color: null,
      border_line_color: null,
    });
  }
  return Bokeh.Plotting.show(figure, place);
}
