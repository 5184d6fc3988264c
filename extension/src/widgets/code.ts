/** The source beside a listing. gpulab/notebook/views/code.py is the other end. */

import { html } from "../shared/dom";
import { type Bytes, follow, keepListening, type Model, setTrait, type Widget } from "../shared/model";
import { type Figures, hottest, reasonsOf, showFigures, showHeat } from "./code/figures";

interface State {
  source: [line: number, text: string][];
  languages: string[];
  language: string;
  /** Compressed JSON of the rows, in the language `listed`. */
  listing: Bytes;
  listed: string;
  /** A row of `source`, or -1. */
  selected: number;
  figures: Figures;
  /** Set by the page, which then gets the counts of instructions. */
  shown: boolean;
}

/** A line of a listing, and the rows of `source` behind it. */
type Row = [text: string, origins: number[]];

// What a source line is for, most telling first, in Tile IR, PTX and SASS. The rest of its
// instructions mostly work out addresses, and the compiler moves those far ahead.
const MAIN = [
  /= mma|\b[A-Z]*MMA\b|wgmma\.mma_async|\bmma\.sync|tcgen05\.mma/,
  /atomic_|\b(atom|red)\.|\b(ATOMG?|REDG?)\b/,
  /store_(view|ptr)|\bst\.global|\b(STG|UTMASTG)\b|cp\.async\.bulk\.tensor\S*\.global\.shared/,
  /load_(view|ptr)|\bld\.global|\b(LDG|LDGSTS|UTMALDG)\b|cp\.async\.(bulk\.tensor|c[ag])/,
  /= (reduce|scan|exp|log|r?sqrt|sin|cos|tan|pow)|\b(shfl|redux|ex2|lg2|r?sqrt|sin|cos|tanh)\.|\b(SHFL|REDUX|MUFU)\b/,
  /= (\w+f|fma)\b|\b(add|sub|mul|div|fma|min|max)\S*\.b?f\d|\b[FDH](ADD|MUL|FMA|MNMX)/,
];

function mainInstruction(nodes: HTMLElement[]): HTMLElement | undefined {
  const first = (pattern: RegExp) => nodes.find((node) => pattern.test(node.textContent));
  return MAIN.map(first).find(Boolean) ?? nodes[0];
}

async function inflate(bytes: Bytes): Promise<Row[]> {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

function reveal(pane: HTMLElement, node?: HTMLElement): void {
  if (!node) return;
  const offset = node.offsetTop - pane.scrollTop;
  if (offset < 0 || offset > pane.clientHeight - 32) pane.scrollTop += offset - pane.clientHeight / 3;
}

export default {
  async render({ model, el }) {
    await keepListening(model);
    let clicked: EventTarget | null | undefined;
    const select = (row: number, node?: EventTarget | null) => {
      clicked = node;
      setTrait(model, "selected", row);
      mark();
    };
    const gutters = model.get("source").map(() => html("span", { class: "gpulab-gutter" }));
    const sourceRows = model.get("source").map(([line, text], row) =>
      html(
        "div",
        { "data-line": line, onclick: () => select(row) },
        gutters[row],
        html("span", { class: "gpulab-number" }, String(line)),
        text,
      ),
    );
    const head = html("header", { class: "gpulab-gutter" });
    const source = html("div", { class: "gpulab-code gpulab-source" }, head, ...sourceRows);
    const listing = html("div", { class: "gpulab-code gpulab-listing" });
    const buttons = model
      .get("languages")
      .map((name) => html("button", { onclick: () => setTrait(model, "language", name) }, name));
    const count = html("small");
    const bar = html("div", { class: "gpulab-bar" }, ...buttons, count);
    const [reasons, note] = [html("div", { class: "gpulab-reasons" }), html("small")];
    const split = html("div", { class: "gpulab-split" }, source, listing);
    el.append(html("div", { class: "gpulab-view" }, bar, split, reasons, note));
    follow(model, ["figures"], () => showFigures(model.get("figures"), head, gutters, note));
    setTrait(model, "shown", true);

    let rows: Row[] = [];
    let lines: HTMLElement[] = [];
    const mark = () => {
      const selected = model.get("selected");
      sourceRows.forEach((node, row) => node.classList.toggle("gpulab-marked", row === selected));
      const marked = lines.filter((node, i) => node.classList.toggle("gpulab-marked", rows[i][1].includes(selected)));
      if (rows.length > 1) count.textContent =
        selected < 0
          ? "Click a line on either side to see its counterpart."
          : `${marked.length} of ${rows.length} lines come from line ${model.get("source")[selected][0]}.`;
      const hot = model.get("figures").lines[selected];
      reasons.replaceChildren(...reasonsOf(hot, model.get("source")[selected]?.[0], select));
      const culprits = hot?.reasons?.[0]?.[3] ?? [];
      sourceRows.forEach((node, row) => node.classList.toggle("gpulab-culprit", culprits.includes(row)));
      // A line that was clicked in the listing stays under the pointer.
      reveal(listing, marked.find((node) => node === clicked) ?? hottest(marked) ?? mainInstruction(marked));
      reveal(source, sourceRows[selected]);
    };
    model.on("change:selected", mark);
    // A pane can't scroll until it is on the page.
    new ResizeObserver(mark).observe(split);
    let turn = 0;
    follow(model, ["language", "listed", "listing"], async () => {
      const [language, own] = [model.get("language"), ++turn];
      buttons.forEach((button) => button.setAttribute("aria-pressed", String(button.textContent === language)));
      split.dataset.language = language;
      [rows, lines] = [[], []];
      listing.replaceChildren();
      count.textContent = "Working…";
      if (model.get("listed") !== language) return;
      const inflated = await inflate(model.get("listing"));
      if (own !== turn) return;
      rows = inflated;
      // A single row says why there is no listing.
      listing.classList.toggle("gpulab-unlisted", rows.length === 1);
      count.textContent = "";
      lines = rows.map(([text, origins]) =>
        html("div", { onclick: ({ currentTarget }) => select(origins[0] ?? -1, currentTarget) }, text),
      );
      showHeat(language === "SASS" ? model.get("figures").sass : {}, listing, lines);
      listing.replaceChildren(...lines);
      const used = new Set(rows.flatMap(([, origins]) => origins));
      sourceRows.forEach((node, row) => node.classList.toggle("gpulab-unused", !used.has(row)));
      mark();
    });
  },
} satisfies Widget<Model<State>>;
