/** A chart, as the views in gpulab/notebook/views describe one. */

/** chart_axes.py adds the range and the ticks that a view leaves out. */
export interface Axis {
  label?: string;
  log?: boolean;
  range: [start: number, end: number];
  ticks: [place: number, text: string][];
  grid?: boolean;
}

type Points = { kind: "scatter" | "line" | "step"; data: Record<"x" | "y", number[]> };
type Bars = { kind: "quad"; data: Record<"left" | "right" | "top" | "bottom", number | number[]> };

/** `tip` is the text to show on hover, and `color` is a place in the palette. */
export type Mark = (Points | Bars) & { data: { tip?: string[] }; color?: number; legend?: string };

export interface Chart {
  title: string;
  x: Axis;
  y: Axis;
  marks: Mark[];
  height?: number;
}

export const COLORS = ["#3b8bd9", "#f28e2b", "#3fa66b", "#d9534f", "#9c74d4", "#29b1b8", "#b5a02e"];

export const heightOf = (chart: Chart): number => chart.height ?? 210;
