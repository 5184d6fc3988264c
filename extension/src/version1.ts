/** Reads the outputs of version 1, which has no metadata: only attributes in HTML, and text. */

import type { CodeCell } from "@jupyterlab/cells";

import { definitions } from "./definitions";
import { type Output, type Problem, type Reading, type Result, sourceOf } from "./records";

const PLACE = /^Cell (\d+), line (\d+)(?:: ([^\n]*))?/;
const ERRORS = ["Error", "CompileError", "LaunchError", "DeviceError", "GraphError"];
const SHOWN_FIGURES = /^(CPU time|GPU time|occupancy)/;
const WIDGET_REPR = /^(Tabs\(titles=\('(Timing|Occupancy)'|TuningView\(|<GraphView: |(VBox\(children=\()?<Charts: )/;

export const isOldWidget = ({ data }: Output): boolean => WIDGET_REPR.test(String(data["text/plain"]));

/** Counts repeat after a restart, so the cell must also have the quoted line at that place. */
function locate(place: string, quoted: string, shownIn: CodeCell, cells: CodeCell[]): Partial<Problem> {
  const [, count, line] = (PLACE.exec(place) ?? []).map(Number);
  const counted = (shownIn.model.executionCount === count ? [shownIn] : cells).filter(
    ({ model }) => model.executionCount === count,
  );
  const found = counted.filter(
    (cell) => !cell.model.isDirty && sourceOf(cell).split("\n")[line - 1]?.trim() === quoted.trim(),
  );
  return { cell: found.length === 1 ? found[0] : undefined, line };
}

function readError({ data }: Output, shownIn: CodeCell, cells: CodeCell[]): Problem[] {
  const error = data["application/vnd.jupyter.error"] as { ename: string; evalue: string } | undefined;
  const message = error && ERRORS.includes(error.ename) && PLACE.exec(error.evalue)?.[3];
  if (!message) return [];
  const quoted = error.evalue.slice(error.evalue.lastIndexOf("\n"));
  return [{ kind: error.ename, message, ...locate(error.evalue, quoted, shownIn, cells) }];
}

export function readVersion1(output: Output, shownIn: CodeCell, cells: CodeCell[]): Reading {
  const html = String(output.data["text/html"] ?? "");
  if (!html.includes("data-gpulab")) return { results: [], problems: readError(output, shownIn, cells) };
  // A parsed document runs no script and loads nothing.
  const page = new DOMParser().parseFromString(html, "text/html");
  const all = (role: string) => [...page.querySelectorAll<HTMLElement>(`[data-gpulab="${role}"]`)];
  const problems = all("finding").map((node): Problem => {
    const { kind = "", message = "", place = "" } = node.dataset;
    return { kind, message, ...locate(place, node.querySelector("pre")?.textContent ?? "", shownIn, cells) };
  });
  const title = all("kernel")[0]?.textContent;
  // A title with no grid is that of a %%cuda cell's module, which is no kernel.
  if (title ? !title.includes("[") : !problems.length) return { results: [], problems };

  const name = title?.split("[")[0] ?? null;
  const defines = (cell: CodeCell) => definitions(sourceOf(cell)).some((each) => each.name === name);
  const definers = defines(shownIn) ? [shownIn] : cells.filter(defines);
  const count = shownIn.model.executionCount ?? 0;
  const unchanged = definers.filter(({ model }) => !model.isDirty && (model.executionCount ?? Infinity) <= count);
  const figures = all("figure").map(({ children }) => [...children].map((part) => part.textContent));
  const result: Result = {
    name,
    shownIn,
    definedIn: unchanged[0],
    outdated: (definers.length > 0 && unchanged.length !== 1) || problems.some(({ cell, line }) => line && !cell),
    time: count, // older than any record's time
    figures: figures.filter(([, label]) => SHOWN_FIGURES.test(label ?? "")).map((parts) => parts.join(" ")),
    findings: all("verdict").length ? problems.map(({ kind }) => kind) : null,
    problems,
  };
  return { results: [result], problems };
}
