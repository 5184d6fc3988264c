/** The source with its variables, and one of them as a heat map. */

import { html, prose } from "../shared/dom";
import { keepListening, type Model, type Widget } from "../shared/model";
import { page } from "../shared/page";
import type { Question, Row, Scene, State } from "./values/state";
import { tilePane } from "./values/tile";

type Values = Model<State, Question, Scene>;

/** Only one question is on its way at a time, so a drag of the slider never builds a queue. */
function asker(model: Values, draw: (scene: Scene) => void, busy: (waiting: boolean) => void) {
  let next: Question | undefined;
  let waiting = false;
  const send = () => {
    if (next && !waiting) {
      model.send(next);
      [next, waiting] = [undefined, true];
    }
    busy(waiting);
  };
  model.on("msg:custom", (scene) => {
    waiting = false;
    send();
    draw(scene);
  });
  const ask = (question: Question) => {
    // A turn and a lane belong to the variable that was chosen when they were asked for.
    next = "variable" in question ? { block: next?.block, ...question } : { ...next, ...question };
    send();
  };
  return { ask, waiting: () => waiting };
}

export default {
  async render({ model, el }) {
    await keepListening(model);
    const { ask, waiting } = asker(model, draw, (busy) => view.setAttribute("aria-busy", String(busy)));
    const lines: Row[] = JSON.parse(model.get("source"));
    const oninput = (): void => ask({ block: inputs.map((input) => Math.trunc(input.valueAsNumber) || 0) });
    const inputs = model.get("grid").map((size, axis) =>
      html("input", { type: "number", min: 0, max: size - 1, "aria-label": `Block, axis ${axis}`, oninput }),
    );
    const chips = new Map<number, HTMLButtonElement>();
    const rows = lines.map(({ line, text, variables }) => {
      const own = variables.map(([number, name]) => {
        const attributes = { "data-name": name, onclick: () => ask({ variable: number }) };
        const chip = html("button", attributes, html("b", {}, name), html("small"), html("span"));
        chips.set(number, chip);
        return chip;
      });
      const indent = text.slice(0, text.length - text.trimStart().length); // apart, so that a long line wraps under its start
      const parts = [html("span", {}, indent), html("span", {}, text.trimStart())];
      const code = html("div", {}, html("span", { class: "gpulab-number" }, String(line)), ...parts);
      return html("div", { class: "gpulab-row", "data-line": line }, code, html("div", {}, ...own));
    });
    const onkeydown = (event: KeyboardEvent) => {
      const step = { ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      const present = [...chips.values()].filter((chip) => !chip.hidden);
      const chip = present[present.findIndex((each) => each === event.target) + step];
      chip?.focus();
      chip?.click();
    };
    const heads = lines.map(({ head }) => (head ? [html("small", { class: "gpulab-head" }, head)] : []));
    const source = html("div", { class: "gpulab-lines", onkeydown }, ...rows.flatMap((row, i) => [...heads[i], row]));
    const [remarks, working, tile] = [html("div"), html("small", { class: "gpulab-working" }, "Working…"), tilePane(ask)];
    const origin = html("button", { onclick: () => ask({ origin: true }) }, "Go to where it starts");
    const grid = html("small", {}, `of a grid of ${model.get("grid").join("×")}`);
    const bar = html("div", { class: "gpulab-bar" }, "Block", ...inputs, grid, origin, working);
    const view = el.appendChild(html("div", { class: "gpulab-view gpulab-values" }, bar, remarks, source, tile.node));
    // Or else JupyterLab takes the arrow keys and Enter for its own commands.
    for (const control of view.querySelectorAll("button, input, [tabindex]")) control.toggleAttribute("data-lm-suppress-shortcuts");

    let last: HTMLElement | undefined;
    const reveal = (chosen?: HTMLElement) => {
      if (!chosen || !source.clientHeight) return;
      const offset = chosen.offsetTop - source.scrollTop;
      const hidden = offset < 0 || offset > source.clientHeight - 24;
      if (chosen !== last && hidden) source.scrollTop += offset - source.clientHeight / 2;
      last = chosen;
      if (page.gpulabWantsFocus) chosen.focus();
      page.gpulabWantsFocus = false;
    };
    let variable = -1;
    const chosen = () => chips.get(variable);
    function draw(shown: Scene): void {
      variable = shown.value?.variable ?? -1;
      view.dataset.block = shown.block.join(",");
      inputs.forEach((input, axis) => {
        if (!waiting() && (input.value || input !== document.activeElement)) input.value = String(shown.block[axis]);
      });
      origin.hidden = !shown.hasOrigin;
      remarks.replaceChildren(...shown.remarks.map((text) => html("div", { class: "gpulab-remark" }, ...prose(text))));
      rows.forEach((row, i) => row.classList.toggle("gpulab-guilty", i === shown.marked));
      for (const [each, chip] of chips) {
        const found = shown.variables[each];
        chip.hidden = !found;
        if (!found) continue;
        const [, type, range] = chip.children;
        [type.textContent, range.textContent] = [found.type, found.range];
        chip.title = found.stale ? "It has no value in this turn. This is from another." : "";
        chip.classList.toggle("gpulab-stale", found.stale);
        chip.classList.toggle("gpulab-nan", found.range.includes("NaN"));
        chip.setAttribute("aria-pressed", String(chip === chosen()));
        chip.tabIndex = chip === chosen() ? 0 : -1;
      }
      tile.draw(shown.value, waiting());
      reveal(chosen());
    }
    for (const unknown of [origin, tile.node, ...chips.values()]) unknown.hidden = true;
    ask({});
    // It has no height before it is attached, nor while another tab is open.
    const sizes = new ResizeObserver(() => reveal(chosen()));
    sizes.observe(source);
    return () => sizes.disconnect();
  },
} satisfies Widget<Values>;
