/** The pane that draws the graph: its tasks, or groups of them. */

import { clamp, counted } from "../../shared/numbers";
import { type Context, type Found, Pane, type Rectangle, RED, type TaskState } from "./pane";
import { ANCESTOR, CRITICAL, FAILED, SELECTED } from "./state";
import type { GraphView } from "./view";

type Tally = Partial<Record<TaskState, number>>;
type Outstanding = [x: number, y: number, state: TaskState, flags: number, ringed: boolean];

const OPACITY = { waiting: 0.2, ready: 0.45, running: 1, done: 1, stopped: 0.45, failed: 1 };
const AMBER = "#e08a00", CROSS = 4;

function cross(context: Context, x: number, y: number, arm: number): void {
  for (const side of [-arm, arm]) {
    context.moveTo(x - arm, y - side);
    context.lineTo(x + arm, y + side);
  }
}

export class DagPane extends Pane {
  private radius = 0;
  private cell = [0, 0];

  constructor(view: GraphView) {
    super(view, "Graph", "window");
  }

  protected least(): number[] {
    return this.view.scene.about.pitch.map((pitch) => 6 * pitch);
  }

  private state(mark: number): TaskState {
    const { scene: { states, marks, status }, moment, now } = this.view;
    if (!states.end) return status.phase === "graph" ? "done" : "waiting";
    if (states.end[mark] <= moment) return "done";
    if (states.start[mark] > moment) return states.ready[mark] <= moment ? "ready" : "waiting";
    if (status.phase === "live" || moment < now) return "running";
    return marks.flags[mark] & FAILED ? "failed" : "stopped";
  }

  /** A stripe for each function, as wide as its share of the group. */
  private fillGroup(context: Context, mark: number, [left, top, width, height]: Rectangle): void {
    const { shape: { mix }, about: { colours } } = this.view.scene;
    colours.forEach((colour, n) => {
      const stripe = width * mix[mark * colours.length + n] / 255;
      context.fillStyle = colour;
      if (stripe) context.fillRect(left, top, stripe, height);
      left += stripe;
    });
  }

  private groupBox(x: number, y: number): Rectangle {
    const [width, height] = this.cell, shown = Math.max(0.85 * width, width - 12);
    return [x - shown / 2, y - height / 2, shown, height - 0.7];
  }

  /** Returns the number of tasks in each state, where a group's tasks share the group's. */
  draw(): Tally {
    const context = this.begin(), { shape, marks } = this.view.scene, tally: Tally = {};
    const [width, height] = [this.toX(shape.size[0]) - this.toX(0), this.toY(shape.size[1]) - this.toY(0)];
    const spacing = Math.sqrt(this.width * this.height / Math.max(shape.x.length, 1));
    this.radius = clamp(0.36 * Math.min(width, Math.max(height, 0.4 * spacing)), 1.5, 11);
    this.cell = [width, height];
    const densest = shape.count.reduce((a, b) => Math.max(a, b), 1), outstanding: Outstanding[] = [];
    this.drawLines(context);
    this.drawCrosses(context);
    shape.x.forEach((_, mark) => {
      const state = this.state(mark), flags = marks.flags[mark];
      const x = this.toX(shape.x[mark]), y = this.toY(shape.y[mark]);
      tally[state] = (tally[state] ?? 0) + shape.count[mark];
      context.globalAlpha = OPACITY[state] * this.view.emphasis(flags);
      context.fillStyle = context.strokeStyle = state === "failed" ? RED : this.view.colour(shape.function[mark]);
      context.beginPath();
      if (shape.grouped) {
        context.globalAlpha *= 0.35 + 0.65 * shape.count[mark] / densest;
        this.fillGroup(context, mark, this.groupBox(x, y));
      } else {
        context.arc(x, y, this.radius, 0, 2 * Math.PI);
        context.fill();
      }
      if (state === "ready" || state === "stopped") {
        context.globalAlpha = this.view.emphasis(flags);
        context.lineWidth = Math.min(this.radius / 2.5, 2);
        context.stroke();
      }
      if (shape.parts[mark]) this.drawMerged(context, x, y, shape.parts[mark]);
      if (state === "running" || state === "failed" || flags & SELECTED) {
        outstanding.push([x, y, state, flags, shape.parts[mark] > 0]);
      }
    });
    context.globalAlpha = 1;
    for (const each of outstanding) this.drawOutstanding(context, each);
    this.drawKeys(context);
    const [left, right, top, bottom] = this.window, whole = right - left + bottom - top === 2;
    const shown = counted(shape.count.reduce((a, b) => a + b, 0));
    this.note.textContent = shape.grouped ? `${shown} tasks in groups: zoom in for each`
      : whole ? `Ctrl + wheel zooms, a click selects${this.view.scene.about.opens ? " a launch and opens it" : ""}`
      : `${shown} tasks in view`;
    return tally;
  }

  private drawLines(context: Context): void {
    const { scene: { shape: { lines }, marks }, showsPath } = this.view;
    const faint = clamp(40 / (marks.lines.length + 1) ** 0.8, 0.04, 0.5);
    const layers = [[0, faint * this.view.emphasis(0), 1], [ANCESTOR, clamp(2 * faint, 0.2, 0.7), 1]];
    if (showsPath) layers.push([CRITICAL, 0.9, 2.5]);
    context.strokeStyle = this.ink;
    for (const [flag, opacity, width] of layers) {
      context.globalAlpha = opacity;
      context.lineWidth = width;
      // One stroke for each: a path of thousands of crossing lines is slow to fill.
      marks.lines.forEach((flags, n) => {
        if (flag ? !(flags & flag) : flags & ANCESTOR) return;
        context.beginPath();
        context.moveTo(this.toX(lines[4 * n]), this.toY(lines[4 * n + 1]));
        context.lineTo(this.toX(lines[4 * n + 2]), this.toY(lines[4 * n + 3]));
        context.stroke();
      });
    }
  }

  private middle(edge: number): [x: number, y: number] {
    const [x, y, toX, toY] = this.view.scene.shape.lines.slice(4 * edge, 4 * edge + 4);
    return [this.toX((x + toX) / 2), this.toY((y + toY) / 2)];
  }

  /** On each edge that fusion has left. */
  private drawCrosses(context: Context): void {
    const arm = Math.min(CROSS, this.radius / 2);
    context.globalAlpha = 1;
    context.strokeStyle = AMBER;
    context.lineWidth = arm / 2;
    this.view.scene.shape.reason.forEach((_, edge) => {
      context.beginPath();
      cross(context, ...this.middle(edge), arm);
      context.stroke();
    });
  }

  /** A ring, and inside it the number of launches. */
  private drawMerged(context: Context, x: number, y: number, parts: number): void {
    context.lineWidth = this.radius / 6;
    context.beginPath();
    context.arc(x, y, 1.28 * this.radius, 0, 2 * Math.PI);
    context.stroke();
    if (this.radius < 7) return;
    context.fillStyle = "white";
    context.textAlign = "center";
    context.fillText(String(parts), x, y + 0.5);
  }

  private drawOutstanding(context: Context, [x, y, state, flags, ringed]: Outstanding): void {
    const radius = this.radius + (flags & SELECTED ? 4 : 1.5) + (ringed ? 0.3 * this.radius : 0);
    context.strokeStyle = state === "failed" ? RED : this.ink;
    context.lineWidth = this.view.scene.shape.grouped ? 1 : clamp(this.radius / 3, 1, 2.5);
    context.beginPath();
    if (state === "failed") {
      context.lineWidth = 3;
      cross(context, x, y, Math.max(radius + 2, 7));
    } else if (this.view.scene.shape.grouped) {
      context.rect(...this.groupBox(x, y));
    } else context.arc(x, y, radius, 0, 2 * Math.PI);
    context.stroke();
  }

  private drawKeys(context: Context): void {
    const { shape } = this.view.scene, [width, height] = this.cell;
    if (shape.grouped || width < 44 || height < 2 * this.radius + 16) return;
    const letters = Math.floor(width / 6.5);
    context.fillStyle = this.ink;
    context.textAlign = "center";
    shape.keys.forEach((key, mark) => {
      const text = key.length > letters ? `${key.slice(0, letters - 1)}…` : key;
      const y = Math.min(this.toY(shape.y[mark]) + this.radius + (shape.parts[mark] ? 15 : 9), this.height - 5);
      context.fillText(text, this.toX(shape.x[mark]), y);
    });
  }

  /** The nearest edge that fusion has left, if the pointer is on one. */
  private edgeAt(x: number, y: number): Found | null {
    const { lines, reason, reasons } = this.view.scene.shape;
    let found: Found | null = null, nearest = 2 * CROSS;
    reason.forEach((number, edge) => {
      const [fromX, fromY] = [this.toX(lines[4 * edge]), this.toY(lines[4 * edge + 1])];
      const [dx, dy] = [this.toX(lines[4 * edge + 2]) - fromX, this.toY(lines[4 * edge + 3]) - fromY];
      const share = clamp(((x - fromX) * dx + (y - fromY) * dy) / (dx * dx + dy * dy), 0, 1);
      const distance = Math.hypot(fromX + share * dx - x, fromY + share * dy - y);
      if (distance < nearest) [found, nearest] = [{ reason: reasons[number] }, distance];
    });
    return found;
  }

  protected at(x: number, y: number): Found | null {
    const { shape } = this.view.scene;
    let best = -1, nearest = shape.grouped ? Math.hypot(...this.cell) / 2 : this.radius + 5;
    shape.x.forEach((_, mark) => {
      const distance = Math.hypot(this.toX(shape.x[mark]) - x, this.toY(shape.y[mark]) - y);
      if (distance < nearest) [best, nearest] = [mark, distance];
    });
    if (best < 0) return this.edgeAt(x, y);
    const state = this.view.scene.status.phase === "graph" ? undefined : this.state(best);
    if (shape.grouped) return { count: shape.count[best], state };
    return { task: shape.task[best], key: shape.keys[best], function: shape.function[best], state };
  }
}
