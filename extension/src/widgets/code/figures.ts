/** The heat or the counts beside the code. gpulab/notebook/views/line_figures.py makes them. */

import { html } from "../../shared/dom";

/** `culprits` are the rows of the source that the words name. */
type Reason = [words: string, percent: string, share: number, culprits: number[]];

/** Counts have only `cells`, one for each column. */
interface Line {
  cells: string[];
  share?: number;
  reasons?: Reason[];
}

/** By row. */
type Lines = Partial<Record<number, Line>>;

export interface Figures {
  title: string;
  note: string;
  columns: string[];
  lines: Lines;
  sass: Lines;
}

/** From this share on, the main reason stands under its line. */
const TELLING = 0.04;

const cells = (texts: string[]) => texts.map((text) => html("span", {}, text));

function warm(lines: Lines, nodes: (HTMLElement | null)[]): void {
  const most = Math.max(...Object.values(lines).map((line) => line?.share ?? 0));
  nodes.forEach((node, row) => {
    const { share, reasons } = lines[row] ?? {};
    if (!node || !share) return;
    node.style.setProperty("--heat", String(Math.sqrt(share / most)));
    if (share >= TELLING && reasons?.length) node.dataset.reason = `${reasons[0][1]} ${reasons[0][0]}`;
  });
}

export function showFigures(figures: Figures, head: HTMLElement, gutters: HTMLElement[], note: HTMLElement): void {
  head.replaceChildren(...cells(figures.columns));
  gutters.forEach((node, row) => node.replaceChildren(...cells(figures.lines[row]?.cells ?? figures.columns.map(() => ""))));
  warm(figures.lines, gutters.map((node) => node.parentElement));
  note.replaceChildren(html("b", {}, `${figures.title}. `), figures.note);
}

export function showHeat(lines: Lines, pane: HTMLElement, nodes: HTMLElement[]): void {
  pane.classList.toggle("gpulab-heated", Object.keys(lines).length > 0);
  warm(lines, nodes);
  nodes.forEach((node, row) => {
    const line = lines[row];
    if (line) [node.dataset.share, node.title] = [line.cells[0], line.reasons?.[0][0] ?? ""];
  });
}

export function hottest(nodes: HTMLElement[]): HTMLElement | undefined {
  const heat = (node: HTMLElement) => Number(node.style.getPropertyValue("--heat"));
  return nodes.filter(heat).sort((a, b) => heat(b) - heat(a))[0];
}

/** A bar for each of a line's reasons. One that names a line is a button that goes there. */
export function reasonsOf(line: Line | undefined, number: number, select: (row: number) => void): HTMLElement[] {
  const { share: whole, reasons } = line ?? {};
  if (!line || !whole || !reasons) return [];
  const bars = reasons.map(([words, percent, share, [culprit]]) =>
    html(
      "div",
      { style: `--part: ${share / whole}` },
      html("span", {}, percent),
      culprit === undefined ? words : html("button", { onclick: () => select(culprit) }, words),
    ),
  );
  return [html("b", {}, `Line ${number} has ${line.cells[0]} of the samples`), ...bars];
}
