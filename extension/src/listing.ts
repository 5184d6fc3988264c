/** A notebook's kernels, each with the latest results that still hold for it. */

import type { CodeCell } from "@jupyterlab/cells";

import { type Definition, definitions, isCuda } from "./definitions";
import { readCells } from "./outputs";
import { type Result, sourceOf } from "./records";

export interface Entry extends Partial<Definition> {
  name: string;
  cell: CodeCell;
  figures: string[];
  /** Null if the kernel wasn't checked. */
  findings: string[] | null;
}

const blank = { figures: [], findings: null };

/** The kernel of a check that doesn't name it is the one that has its findings' lines. */
function checked({ problems }: Result, entries: Entry[]): Entry | undefined {
  const faulty = entries.filter(({ cell, first = 0, last = 0 }) =>
    problems.some(({ cell: at, line = -1 }) => at === cell && first <= line && line <= last),
  );
  return faulty.length === 1 ? faulty[0] : undefined;
}

export function listKernels(cells: CodeCell[]): Entry[] {
  const results = readCells(cells).results.filter(({ outdated }) => !outdated);
  const entries: Entry[] = cells.flatMap((cell) => {
    // What was compiled of a %%cuda cell is in its results, and its text is only a guess at that.
    const compiled = isCuda(sourceOf(cell)) && results.some(({ definedIn }) => definedIn === cell);
    const named = new Map((compiled ? [] : definitions(sourceOf(cell))).map((each) => [each.name, each]));
    return [...named.values()].map((definition) => ({ ...definition, cell, ...blank }));
  });
  const fromFiles = new Map<string, Entry>();
  for (const result of results.sort((a, b) => a.time - b.time)) {
    const { name, definedIn, shownIn, figures, findings } = result;
    let entry: Entry | undefined;
    if (name === null) {
      entry = checked(result, entries);
    } else if (definedIn) {
      entry = entries.find((each) => each.cell === definedIn && each.name === name);
      if (!entry) entries.push((entry = { name, cell: definedIn, ...blank }));
    } else {
      fromFiles.set(name, (entry = { ...blank, ...fromFiles.get(name), name, cell: shownIn }));
    }
    if (entry && figures.length) entry.figures = figures;
    if (entry && findings) entry.findings = findings;
  }
  return [...entries, ...fromFiles.values()].sort((a, b) => cells.indexOf(a.cell) - cells.indexOf(b.cell));
}
