/** The tiles that a block touches. gpulab/notebook/views/memory.py is the other end. */

import { type Child, html, svg } from "../shared/dom";
import { follow, keepListening, type Model, setTrait, type Widget } from "../shared/model";
import { clamp } from "../shared/numbers";

type Block = number[];
type Box = [start: number, stop: number][];
type Place = [array: string, index: number[]];

interface Described {
  name: string;
  dtype: string;
  shape: number[];
  tile: number[] | null;
}

interface Touches {
  reads: Box[];
  writes: Box[];
  complete: boolean;
}

type Visitors = Record<"read" | "written", { blocks: Block[]; count: number }> & { complete: boolean };

interface State {
  grid: number[];
  arrays: Described[];
  block: Block;
  touched: { block: Block; remark: string; arrays: Record<string, Touches> };
  element: Place | [];
  visitors: ({ element: Place } & (Visitors | { problem: string })) | { element?: undefined };
}

const WIDTH = 230;
const MAX_HEIGHT = 150;
const MAX_LISTED = 6;
const SIDES = ["reads", "writes"] as const;

const tuple = (numbers: number[]) => `(${numbers.join(",\u00a0")})`;
const lastTwo = <Item>(list: Item[], filler: Item) => [filler, filler, ...list].slice(-2);

function inWords(array: Described, boxes: Box[]): string {
  const tile = array.tile ?? [];
  const isTile = (box: Box) =>
    tile.length && box.every(([a, b], i) => a % tile[i] === 0 && b === Math.min(a + tile[i], array.shape[i]));
  const names = boxes.map((box) =>
    isTile(box)
      ? tuple(box.map(([start], i) => start / tile[i]))
      : `[${box.map(([start, stop]) => (stop - start > 1 ? `${start}:${stop}` : start)).join(", ")}]`,
  );
  const noun = boxes.every(isTile) ? (boxes.length > 1 ? `${boxes.length} tiles: ` : "tile ") : "";
  if (names.length > MAX_LISTED) names.splice(MAX_LISTED - 2, names.length - MAX_LISTED + 1, "…");
  return noun + names.join(" ");
}

/** An array is drawn by its last two axes. */
function picture(array: Described, touched: Touches, onPick: (index: number[]) => void): SVGElement {
  const [rows, columns] = lastTwo(array.shape, 1);
  const height = rows === 1 ? 26 : clamp((WIDTH * rows) / columns, 40, MAX_HEIGHT);
  const width = clamp((height * columns) / rows, 60, WIDTH);
  const across = rows === 1 ? WIDTH : width;
  const [dy, dx] = [height / rows, across / columns];
  const shapes = [svg("rect", { class: "gpulab-array", width: across, height })];
  for (const side of SIDES) {
    for (const box of touched[side]) {
      const [[top, bottom], [left, right]] = lastTwo(box, [0, 1]);
      const size = { width: Math.max((right - left) * dx, 2), height: Math.max((bottom - top) * dy, 2) };
      shapes.push(svg("rect", { class: `gpulab-${side}`, x: left * dx, y: top * dy, ...size }));
    }
  }
  const [down, along] = lastTwo(array.tile ?? [1, 1], 1);
  let path = "";
  if (along * dx >= 3) for (let x = along; x < columns; x += along) path += `M${x * dx} 0V${height}`;
  if (down * dy >= 3) for (let y = down; y < rows; y += down) path += `M0 ${y * dy}H${across}`;
  shapes.push(svg("path", { class: "gpulab-tiles", d: path }));
  const onclick = (event: MouseEvent) => {
    const frame = drawing.getBoundingClientRect();
    const place = (offset: number, length: number, count: number) =>
      clamp(Math.floor((offset / length) * count), 0, count - 1);
    const row = place(event.clientY - frame.top, frame.height, rows);
    const column = place(event.clientX - frame.left, frame.width, columns);
    const box: Box | undefined = touched.writes[0] ?? touched.reads[0];
    const outer = array.shape.slice(0, -2).map((_, axis) => box?.[axis][0] ?? 0);
    onPick([...outer, ...[row, column].slice(2 - Math.min(array.shape.length, 2))]);
  };
  const drawing = svg("svg", { width: across, height, onclick }, ...shapes);
  return drawing;
}

function card(model: Model<State>, array: Described, touched: Touches): HTMLElement {
  const tile = array.tile?.length ? `, tiles ${array.tile.join("×")}` : "";
  const lines = SIDES
    .filter((side) => touched[side].length)
    .map((side) =>
      html(
        "div",
        { class: `gpulab-says-${side}` },
        `${side} ${inWords(array, touched[side])}${touched.complete ? "" : " and more"}`,
      ),
    );
  const onPick = (index: number[]) => setTrait(model, "element", [array.name, index]);
  return html(
    "div",
    { class: "gpulab-card", "data-array": array.name },
    html("div", {}, html("b", {}, array.name), html("small", {}, ` ${array.dtype} ${array.shape.join("×")}${tile}`)),
    array.shape.includes(0) ? "empty" : picture(array, touched, onPick),
    ...(lines.length ? lines : [html("small", {}, "not touched by this block")]),
  );
}

function visitorsOf(model: Model<State>): Child[] {
  const [found, element] = [model.get("visitors"), model.get("element")];
  if (!element.length) return [html("small", {}, "Click an array to see which blocks touch that element.")];
  const parts: Child[] = [html("b", {}, `${element[0]}[${element[1].join(", ")}]`)];
  if (!found.element || String(found.element) !== String(element)) return [...parts, html("small", {}, " Working…")];
  if ("problem" in found) return [...parts, html("small", {}, ` ${found.problem}`)];
  for (const side of ["written", "read"] as const) {
    const { blocks, count } = found[side];
    if (!count) continue;
    const button = (block: Block) => html("button", { onclick: () => setTrait(model, "block", block) }, tuple(block));
    parts.push(` is ${side} by `, ...blocks.slice(0, MAX_LISTED).map(button));
    if (count > MAX_LISTED) parts.push(` and ${count - MAX_LISTED} more`);
  }
  if (!found.complete) parts.push(html("small", {}, " Addresses that depend on the data are left out."));
  else if (parts.length === 1) parts.push(" is touched by no block.");
  return parts;
}

export default {
  async render({ model, el }) {
    await keepListening(model);
    const oninput = (): void => setTrait(model, "block", inputs.map((input) => Math.trunc(input.valueAsNumber) || 0));
    const inputs = model.get("grid").map((size, axis) =>
      html("input", { type: "number", min: 0, max: size - 1, "aria-label": `bid(${axis})`, oninput }),
    );
    const [cards, remark, visitors] = [html("div", { class: "gpulab-cards" }), html("small"), html("div")];
    const grid = html("small", {}, `of a grid of ${model.get("grid").join("×")}`);
    const chooser = html("div", { class: "gpulab-bar" }, "Block", ...inputs, grid, remark);
    el.append(html("div", { class: "gpulab-view" }, chooser, cards, visitors));
    follow(model, ["block"], () =>
      inputs.forEach((input, axis) => {
        if (input.value !== "" || input !== document.activeElement) input.value = String(model.get("block")[axis]);
      }),
    );
    follow(model, ["touched"], () => {
      const touched = model.get("touched");
      const known = model.get("arrays").filter(({ name }) => touched.arrays[name]);
      cards.dataset.block = touched.block.join(",");
      cards.replaceChildren(...known.map((array) => card(model, array, touched.arrays[array.name])));
    });
    follow(model, ["block", "touched"], () => {
      const touched = model.get("touched"), waiting = String(touched.block) !== String(model.get("block"));
      cards.classList.toggle("gpulab-waiting", waiting);
      remark.textContent = waiting ? "Working…" : touched.remark;
    });
    follow(model, ["element", "visitors"], () => visitors.replaceChildren(...visitorsOf(model)));
  },
} satisfies Widget<Model<State>>;
