/** The pane that draws a run against time: a lane for each worker, and the utilisation below them. */

import { clamp, counted, timeText } from "../../shared/numbers";
import { type Context, type Found, Pane, type Rectangle, RED } from "./pane";
import { type Bars, type Density, FAILED, SELECTED, type Timeline } from "./state";
import type { GraphView } from "./view";

const AXIS_HEIGHT = 18, MIN_CHART_HEIGHT = 64, MAX_LANE_HEIGHT = 170;

export class TimelinePane extends Pane {
  protected override margin = { left: 62, right: 8 };
  private lane = 0;
  private peak = 0;

  constructor(view: GraphView) {
    super(view, "Timeline", "period");
  }

  protected least(): number[] {
    return [50 / (this.view.now || 1), 1];
  }

  private atTime(ns: number): number {
    return this.toX(ns / this.view.now);
  }

  draw(): void {
    const context = this.begin(), { scene: { timeline, status }, moment } = this.view;
    if (!timeline.lanes) return;
    const lanes = Math.max(timeline.lanes.length, 1), room = this.height - 2 * AXIS_HEIGHT - MIN_CHART_HEIGHT;
    this.lane = Math.min(room / lanes, MAX_LANE_HEIGHT);
    const chartTop = lanes * this.lane + AXIS_HEIGHT;
    this.drawAxes(context, timeline, chartTop);
    context.beginPath();
    context.rect(this.margin.left, 0, this.inner + 1, this.height - AXIS_HEIGHT);
    context.clip();
    if (timeline.grouped) this.drawDensity(context, timeline);
    else this.drawBars(context, timeline);
    this.drawUtilisation(context, timeline, chartTop);
    context.globalAlpha = 0.9;
    context.fillStyle = this.ink;
    context.fillRect(this.atTime(moment) - 0.5, 0, 1.5, this.height);
    this.note.textContent = status.clock + (timeline.grouped ? ", as a density: zoom in for each task" : "");
  }

  private drawAxes(context: Context, { lanes, running, capacity }: Timeline, chartTop: number): void {
    const { now } = this.view;
    const [first, last] = this.window.map((share) => share * now), rough = (last - first) / (this.inner / 70);
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * ([1, 2, 5].find((n) => n * power >= rough) ?? 10);
    context.fillStyle = this.ink;
    context.textAlign = "center";
    for (let n = Math.ceil(first / step); n * step <= last; n++) {
      const x = this.atTime(n * step);
      context.globalAlpha = 0.12;
      context.fillRect(x, 0, 1, this.height - AXIS_HEIGHT);
      context.globalAlpha = 0.75;
      context.fillText(n ? timeText(n * step, 9) : "0", Math.min(x, this.width - 22), this.height - 7);
    }
    context.textAlign = "right";
    const every = Math.ceil(14 / this.lane), edge = this.margin.left - 6;
    lanes.forEach((name, n) => n % every || context.fillText(name, edge, Math.max((n + 0.5) * this.lane, 6)));
    this.peak = running.reduce((a, b) => Math.max(a, b), 1e-9);
    context.fillText(`${Number((100 * this.peak / capacity).toPrecision(2))}%`, edge, chartTop + 4);
    context.fillText("0", edge, this.height - AXIS_HEIGHT - 4);
    context.textAlign = "left";
    context.fillText(`Utilisation, of ${counted(capacity)} at a time`, this.margin.left + 4, chartTop - 8);
  }

  private box(timeline: Bars, bar: number): Rectangle {
    const x = this.atTime(timeline.start[bar]);
    const width = this.atTime(timeline.end[bar]) - x, height = timeline.height[bar] * this.lane;
    const gap = Math.min(0.15 * height, 3);
    return [x, timeline.top[bar] * this.lane, Math.max(width - Number(width > 4), 1.2), Math.max(height - gap, 0.7)];
  }

  private drawBars(context: Context, timeline: Bars): void {
    const { moment } = this.view;
    timeline.flags.forEach((flags, bar) => {
      const [x, y, width, height] = this.box(timeline, bar);
      context.globalAlpha = (timeline.start[bar] > moment ? 0.2 : 1) * this.view.emphasis(flags);
      context.fillStyle = flags & FAILED ? RED : this.view.colour(timeline.function[bar]);
      if (flags & FAILED) context.fillRect(x - 4, y, width + 4, height);
      else context.fillRect(x, y, width, height);
      if (flags & SELECTED) {
        context.strokeStyle = this.ink;
        context.lineWidth = 2;
        context.strokeRect(x, y + 1, width, height - 1);
      }
    });
  }

  private bins({ period, running }: Timeline): [left: number, width: number] {
    const [left, right] = period.map((ns) => this.atTime(ns));
    return [left, (right - left) / running.length];
  }

  private drawDensity(context: Context, timeline: Density): void {
    const { density, flags, running } = timeline, [left, width] = this.bins(timeline);
    const cursor = this.atTime(this.view.moment), height = this.lane - Math.min(0.15 * this.lane, 3);
    const snapped = (x: number) => Math.round(x * window.devicePixelRatio) / window.devicePixelRatio;
    density.forEach((busy, cell) => {
      if (!busy && !flags[cell]) return;
      const x = left + cell % running.length * width, y = Math.floor(cell / running.length) * this.lane;
      context.globalAlpha = (0.15 + 0.85 * busy / 255) * (x > cursor ? 0.2 : 1) * this.view.emphasis(flags[cell]);
      context.fillStyle = flags[cell] & FAILED ? RED : this.view.colour(0);
      context.fillRect(snapped(x), y, snapped(x + width) - snapped(x), height);
    });
  }

  private drawUtilisation(context: Context, timeline: Timeline, top: number): void {
    const { running } = timeline, [left, width] = this.bins(timeline), floor = this.height - AXIS_HEIGHT;
    context.beginPath();
    context.moveTo(left, floor);
    running.forEach((count, bin) => {
      const y = floor - count / this.peak * (floor - top - 2);
      context.lineTo(left + bin * width, y);
      context.lineTo(left + (bin + 1) * width, y);
    });
    context.lineTo(left + running.length * width, floor);
    context.fillStyle = this.ink;
    context.globalAlpha = 0.3;
    context.fill();
  }

  protected at(x: number, y: number): Found | null {
    const { timeline } = this.view.scene;
    if (!timeline.lanes || timeline.grouped) return null;
    let best = -1, nearest = 3;
    timeline.task.forEach((_, bar) => {
      const [left, top, width, height] = this.box(timeline, bar);
      const distance = Math.hypot(x - clamp(x, left, left + width), y - clamp(y, top, top + height));
      if (distance < nearest) [best, nearest] = [bar, distance];
    });
    return best < 0 ? null : { task: timeline.task[best], function: timeline.function[best] };
  }
}
