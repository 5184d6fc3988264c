// What the two panes of the graph view share: a canvas that zooms and pans, and the data's form.

const ANCESTOR = 1, CRITICAL = 2, FAILED = 4, SELECTED = 8;
const RED = "#e5484d";
const ARRAYS = { f4: Float32Array, f8: Float64Array, i4: Int32Array, u1: Uint8Array };

// A trait, with each of its buffers as a typed array.
function decoded(trait) {
  const array = ({ dtype, bytes: { buffer, byteOffset, byteLength } }) =>
    new ARRAYS[dtype](buffer.slice(byteOffset, byteOffset + byteLength));
  return Object.fromEntries(Object.entries(trait).map(([k, v]) => [k, v?.dtype ? array(v) : v]));
}

const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const counted = (n) => Math.round(n).toLocaleString("en-US");

function timeText(ns, digits = 3) {
  const [scale, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([s]) => ns >= s) ?? [1, "ns"];
  return `${Number((ns / scale).toPrecision(digits))} ${unit}`;
}

// Shows a window [left, right, top, bottom] of the unit square, between margins.
class Pane {
  margin = { left: 0, right: 0 };

  // `view` is the whole graph view. The kernel hears of the window through `trait`.
  constructor(view, label, trait) {
    this.view = view;
    this.trait = trait;
    this.window = [...view.model.get(trait), 0, 1].slice(0, 4);
    this.canvas = html("canvas", {
      role: "img",
      "aria-label": label,
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.move(event),
      onpointerup: (event) => this.release(event),
      onpointerleave: () => view.hover(null),
      ondblclick: (event) => this.zoom(3, event.offsetX, event.offsetY),
    });
    // A plain wheel scrolls the notebook. A pinch arrives as a wheel with Ctrl.
    const wheel = (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(Math.exp(clamp(-event.deltaY / 200, -0.7, 0.7)), event.offsetX, event.offsetY);
    };
    this.canvas.addEventListener("wheel", wheel, { passive: false });
    const button = (text, name, onclick) =>
      html("button", { "aria-label": `${name}: ${label}`, title: name, onclick }, text);
    const byButton = (factor) => () => this.zoom(factor, this.width / 2, this.height / 2);
    this.note = html("small");
    const bar = html(
      "div", { class: "gpulab-pane-bar" }, this.note,
      button("+", "Zoom in", byButton(2)), button("−", "Zoom out", byButton(0.5)),
      button("All", "Show all", () => this.show([0, 1, 0, 1])),
    );
    this.element = html("div", { class: "gpulab-pane" }, bar, this.canvas);
  }

  get inner() { return this.width - this.margin.left - this.margin.right; }
  toX(x) { return this.margin.left + (x - this.window[0]) / (this.window[1] - this.window[0]) * this.inner; }
  toY(y) { return (y - this.window[2]) / (this.window[3] - this.window[2]) * this.height; }

  show(window) {
    this.window = window;
    this.view.redraw();
    clearTimeout(this.timer);
    const length = this.view.model.get(this.trait).length;
    this.timer = setTimeout(() => setTrait(this.view.model, this.trait, window.slice(0, length)), 120);
  }

  // The window after each axis is scaled about a share of its length, and then shifted by one.
  changed(factors, pivots, shifts) {
    return [0, 1].flatMap((axis) => {
      const [low, high] = this.window.slice(2 * axis), span = high - low;
      const next = clamp(span / factors[axis], Math.min(this.least()[axis], 1), 1);
      const start = clamp(low + pivots[axis] * (span - next) - shifts[axis] * span, 0, 1 - next);
      return [start, start + next];
    });
  }

  zoom(factor, x, y) {
    const pivots = [clamp((x - this.margin.left) / this.inner, 0, 1), y / this.height];
    this.show(this.changed([factor, factor], pivots, [0, 0]));
  }

  press(event) {
    this.drag = { x: event.offsetX, y: event.offsetY, moved: false };
    this.canvas.setPointerCapture(event.pointerId);
  }

  move(event) {
    const { offsetX: x, offsetY: y } = event, drag = this.drag;
    if (!drag) return this.view.hover(this.at(x, y), event);
    if (!drag.moved && Math.hypot(x - drag.x, y - drag.y) < 4) return;
    this.show(this.changed([1, 1], [0, 0], [(x - drag.x) / this.inner, (y - drag.y) / this.height]));
    this.drag = { x, y, moved: true };
  }

  release(event) {
    if (this.drag && !this.drag.moved) this.view.select(this.at(event.offsetX, event.offsetY)?.task);
    this.drag = null;
  }

  // Clears the canvas, at the size that the page gives it, and returns its context.
  begin() {
    const ratio = window.devicePixelRatio;
    ({ clientWidth: this.width, clientHeight: this.height } = this.canvas);
    this.canvas.width = this.width * ratio;
    this.canvas.height = this.height * ratio;
    const context = this.canvas.getContext("2d"), style = getComputedStyle(this.canvas);
    context.scale(ratio, ratio);
    context.font = `11px ${style.fontFamily}`;
    context.textBaseline = "middle";
    this.ink = style.color;
    return context;
  }
}
