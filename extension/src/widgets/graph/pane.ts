/** What the two panes of the graph view share: a canvas that zooms and pans. */

import { html } from "../../shared/dom";
import { setTrait } from "../../shared/model";
import { clamp } from "../../shared/numbers";
import type { Details } from "./state";
import type { GraphView } from "./view";

export type Context = CanvasRenderingContext2D;
export type Rectangle = [left: number, top: number, width: number, height: number];
export type TaskState = "waiting" | "ready" | "running" | "done" | "stopped" | "failed";

/** What is under the pointer: a task, a group of `count` tasks, or an edge that fusion has left. */
export interface Found extends Details {
  function?: number;
  count?: number;
  state?: TaskState;
  reason?: string;
}

export const RED = "#e5484d";

/** Shows a window [left, right, top, bottom] of the unit square, between margins. */
export abstract class Pane {
  readonly element: HTMLElement;
  protected readonly note = html("small");
  protected margin = { left: 0, right: 0 };
  protected window: number[];
  protected width = 0;
  protected height = 0;
  protected ink = "";
  private readonly canvas: HTMLCanvasElement;
  private drag?: { x: number; y: number; moved: boolean };
  private timer?: number;

  /** The kernel hears of the window through `trait`. */
  constructor(
    protected readonly view: GraphView,
    label: string,
    private readonly trait: "window" | "period",
  ) {
    this.window = [...view.model.get(trait), 0, 1].slice(0, 4);
    this.canvas = html("canvas", {
      role: "img",
      "aria-label": label,
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.move(event),
      onpointerup: (event) => this.release(event),
      onpointerleave: (event) => view.hover(null, event),
      ondblclick: (event) => this.zoom(3, event.offsetX, event.offsetY),
    });
    // A plain wheel scrolls the notebook. A pinch arrives as a wheel with Ctrl.
    const wheel = (event: WheelEvent) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(Math.exp(clamp(-event.deltaY / 200, -0.7, 0.7)), event.offsetX, event.offsetY);
    };
    this.canvas.addEventListener("wheel", wheel, { passive: false });
    const button = (text: string, name: string, onclick: () => void) =>
      html("button", { "aria-label": `${name}: ${label}`, title: name, onclick }, text);
    const byButton = (factor: number) => () => this.zoom(factor, this.width / 2, this.height / 2);
    const bar = html(
      "div", { class: "gpulab-pane-bar" }, this.note,
      button("+", "Zoom in", byButton(2)), button("−", "Zoom out", byButton(0.5)),
      button("All", "Show all", () => this.show([0, 1, 0, 1])),
    );
    this.element = html("div", { class: "gpulab-pane" }, bar, this.canvas);
  }

  /** The least width and height of the window. */
  protected abstract least(): number[];

  protected abstract at(x: number, y: number): Found | null;

  protected get inner(): number {
    return this.width - this.margin.left - this.margin.right;
  }

  protected toX(x: number): number {
    return this.margin.left + (x - this.window[0]) / (this.window[1] - this.window[0]) * this.inner;
  }

  protected toY(y: number): number {
    return (y - this.window[2]) / (this.window[3] - this.window[2]) * this.height;
  }

  private show(window: number[]): void {
    this.window = window;
    this.view.redraw();
    clearTimeout(this.timer);
    const length = this.view.model.get(this.trait).length;
    this.timer = setTimeout(() => setTrait(this.view.model, this.trait, window.slice(0, length)), 120);
  }

  /** The window after each axis is scaled about a share of its length, and then shifted by one. */
  private changed(factors: number[], pivots: number[], shifts: number[]): number[] {
    return [0, 1].flatMap((axis) => {
      const [low, high] = this.window.slice(2 * axis), span = high - low;
      const next = clamp(span / factors[axis], Math.min(this.least()[axis], 1), 1);
      const start = clamp(low + pivots[axis] * (span - next) - shifts[axis] * span, 0, 1 - next);
      return [start, start + next];
    });
  }

  private zoom(factor: number, x: number, y: number): void {
    const pivots = [clamp((x - this.margin.left) / this.inner, 0, 1), y / this.height];
    this.show(this.changed([factor, factor], pivots, [0, 0]));
  }

  private press(event: PointerEvent): void {
    this.drag = { x: event.offsetX, y: event.offsetY, moved: false };
    this.canvas.setPointerCapture(event.pointerId);
  }

  private move(event: PointerEvent): void {
    const { offsetX: x, offsetY: y } = event, drag = this.drag;
    if (!drag) return this.view.hover(this.at(x, y), event);
    if (!drag.moved && Math.hypot(x - drag.x, y - drag.y) < 4) return;
    this.show(this.changed([1, 1], [0, 0], [(x - drag.x) / this.inner, (y - drag.y) / this.height]));
    this.drag = { x, y, moved: true };
  }

  private release(event: PointerEvent): void {
    if (this.drag && !this.drag.moved) this.view.select(this.at(event.offsetX, event.offsetY)?.task);
    this.drag = undefined;
  }

  /** Clears the canvas, at the size that the page gives it, and returns its context. */
  protected begin(): Context {
    const ratio = window.devicePixelRatio;
    ({ clientWidth: this.width, clientHeight: this.height } = this.canvas);
    this.canvas.width = this.width * ratio;
    this.canvas.height = this.height * ratio;
    const context = this.canvas.getContext("2d"), style = getComputedStyle(this.canvas);
    if (!context) throw new Error("The browser gave the graph view no canvas to draw on.");
    context.scale(ratio, ratio);
    context.font = `11px ${style.fontFamily}`;
    context.textBaseline = "middle";
    this.ink = style.color;
    return context;
  }
}
