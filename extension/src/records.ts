/** What gpulab leaves in an output's metadata. gpulab/notebook/records.py writes it. */

import type { CodeCell } from "@jupyterlab/cells";

export type Output = ReturnType<CodeCell["model"]["outputs"]["get"]>;

interface StoredPlace {
  cell_id: string | null;
  count: number;
  checksum: number;
  line: number;
}

interface StoredRecord {
  version: number;
  display_id: string;
  time_s: number;
  kernels: { name: string | null; place: StoredPlace | null; figures: string[]; findings: string[] | null }[];
  problems: { kind: string; message: string; place: StoredPlace | null }[];
}

/** An error or a finding. It has no `cell` unless its line is still there as it was run. */
export interface Problem {
  kind: string;
  message: string;
  cell?: CodeCell;
  line?: number;
}

/** What one output says of a kernel. */
export interface Result {
  /** Null for a check that doesn't say which kernel it was of. */
  name: string | null;
  shownIn: CodeCell;
  /** Missing for a kernel from a file, and for one that has changed since. */
  definedIn?: CodeCell;
  outdated: boolean;
  time: number;
  figures: string[];
  /** Null if the kernel wasn't checked. */
  findings: string[] | null;
  problems: Problem[];
}

export interface Reading {
  results: Result[];
  problems: Problem[];
}

const VERSION = 2;

export function recordOf({ metadata }: Pick<Output, "metadata">): StoredRecord | undefined {
  const record = metadata?.gpulab as unknown as StoredRecord | undefined;
  return record?.version === VERSION ? record : undefined;
}

export const sourceOf = (cell: CodeCell): string => cell.model.sharedModel.getSource();

/** As zlib's. The browser's own hashes are missing from a page that is served without TLS. */
function crc32(text: string): number {
  let crc = ~0;
  for (const byte of new TextEncoder().encode(text)) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc >>> 0;
}

/** The cell of a place, unless it has been edited or run again since. */
function cellOf(place: StoredPlace | null, cells: CodeCell[]): CodeCell | undefined {
  if (!place) return undefined;
  const own = cells.filter(({ model }) => model.id === place.cell_id);
  // A notebook that was run outside JupyterLab has no ids in its records.
  const found = own.length
    ? own.filter(({ model }) => (model.executionCount ?? place.count) === place.count)
    : cells.filter(({ model }) => model.executionCount === place.count);
  const same = found.filter((cell) => crc32(sourceOf(cell)) === place.checksum);
  return same.length === 1 ? same[0] : undefined;
}

export function readRecord(record: StoredRecord, shownIn: CodeCell, cells: CodeCell[]): Reading {
  const problems = record.problems.map(({ kind, message, place }) => ({
    kind,
    message,
    cell: cellOf(place, cells),
    line: place?.line,
  }));
  const results = record.kernels.map(({ name, place, figures, findings }) => {
    const definedIn = cellOf(place, cells);
    const outdated = place ? !definedIn : record.problems.some((each, i) => each.place && !problems[i].cell);
    return { name, shownIn, definedIn, outdated, time: record.time_s, figures, findings, problems };
  });
  return { results, problems };
}
