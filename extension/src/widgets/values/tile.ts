/** One value: its turns, its heat map, and a page of its numbers. */

import { html } from "../../shared/dom";
import { clamp } from "../../shared/numbers";
import type { Question, Value } from "./state";

const MOVES: Record<string, [number, number]> = {
  ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], PageUp: [-8, 0], PageDown: [8, 0],
};

function numbers(value: Value, go: (row: number, column: number) => void): HTMLElement[] {
  const columns = value.cells[0].map((_, c) => html("th", {}, String(value.left + c)));
  const rows = value.cells.map((cells, r) =>
    html(
      "tr",
      {},
      html("th", {}, value.heads[r]),
      ...cells.map(([text, kind], c) => {
        const [row, column] = [value.top + r, value.left + c];
        const chosen = row === value.cell[0] && column === value.cell[1];
        const style = kind && `background: ${value.legend[kind]}66`;
        return html("td", { style, "data-kind": kind, "aria-selected": chosen, onclick: () => go(row, column) }, text);
      }),
    ),
  );
  return [html("tr", {}, html("th"), ...columns), ...rows];
}

function legend({ ends, ramp, legend }: Value): HTMLElement[] {
  const swatch = (background: string, width = 11) => html("i", { style: `background: ${background}; width: ${width}px` });
  const colors = ramp.map((each) => `rgb(${each.join()})`);
  const [low, high] = ends;
  const scale = low === high ? [swatch(colors[1]), low] : [low, swatch(`linear-gradient(90deg, ${colors.join()})`, 56), high];
  const odd = Object.entries(legend).map(([name, color]) => html("span", {}, swatch(color), name));
  return [...(ends.length ? [html("span", {}, ...scale)] : []), ...odd];
}

/** `draw` is told whether a question is still open, since the controls are then ahead of the value. */
export function tilePane(ask: (question: Question) => void) {
  let shape: [number, number] = [1, 1];
  let cell: [number, number] = [0, 0];
  const go = (row: number, column: number) => {
    cell = [clamp(row, 0, shape[0] - 1), clamp(column, 0, shape[1] - 1)];
    ask({ lane: cell[0] * shape[1] + cell[1] });
  };
  const onclick = ({ clientX, clientY }: MouseEvent) => {
    const { top, left, width, height } = picture.getBoundingClientRect();
    go(Math.floor(((clientY - top) / height) * shape[0]), Math.floor(((clientX - left) / width) * shape[1]));
  };
  const onkeydown = (event: KeyboardEvent) => {
    const move = MOVES[event.key];
    if (!move) return;
    event.preventDefault();
    go(cell[0] + move[0], cell[1] + move[1]);
  };
  const [picture, frame] = [html("img", { alt: "" }), html("div", { class: "gpulab-page" })];
  const label = "Heat map. The arrow keys move through its numbers.";
  const heat = html("div", { class: "gpulab-heat", tabindex: 0, role: "img", "aria-label": label, onclick, onkeydown }, picture, frame);
  const slider = html("input", { type: "range", min: 0, "aria-label": "Turn", oninput: () => ask({ turn: slider.valueAsNumber }) });
  const [title, when, table, key] = [html("b"), html("small"), html("table"), html("div", { class: "gpulab-key" })];
  const element = html("div", { class: "gpulab-element", role: "status" });
  const panes = html("div", { class: "gpulab-tile" }, html("div", {}, heat, key), html("div", {}, table, element));
  const node = html("div", {}, html("div", { class: "gpulab-bar" }, title, slider, when), panes);

  function draw(value: Value | null, waiting: boolean): void {
    node.hidden = !value;
    if (!value) return;
    shape = value.shape;
    slider.max = String(value.turns - 1);
    slider.hidden = value.turns < 2;
    if (!waiting) [slider.valueAsNumber, cell] = [value.turn, value.cell];
    title.textContent = value.title;
    when.textContent = value.when;
    slider.setAttribute("aria-valuetext", value.when || String(value.turn));
    picture.src = value.picture;
    Object.assign(heat.style, { width: `${value.size[0]}px`, height: `${value.size[1]}px` });
    const share = (count: number, axis: number) => `${(100 * count) / shape[axis]}%`;
    Object.assign(frame.style, {
      top: share(value.top, 0),
      left: share(value.left, 1),
      height: share(value.cells.length, 0),
      width: share(value.cells[0].length, 1),
    });
    table.replaceChildren(...numbers(value, go));
    key.replaceChildren(...legend(value));
    element.textContent = value.element;
  }
  return { node, draw };
}
