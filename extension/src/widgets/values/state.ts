/** The traits and messages of gpulab/notebook/views/values.py. A variable is a name on a line, and has a number. */

export interface Row {
  line: number;
  text: string;
  /** The name of the cell or file, where a helper begins. */
  head: string;
  variables: [number, string][];
}

export interface Question {
  block?: number[];
  variable?: number;
  /** Counts the values of the chosen variable. */
  turn?: number;
  lane?: number;
  origin?: boolean;
}

/** The chosen value, as a matrix. `cells` is the page of its numbers that begins at `top` and `left`. */
export interface Value {
  variable: number;
  title: string;
  turn: number;
  turns: number;
  when: string;
  shape: [number, number];
  size: [width: number, height: number];
  picture: string;
  ends: string[];
  ramp: number[][];
  legend: Record<string, string>;
  cell: [number, number];
  top: number;
  left: number;
  heads: string[];
  cells: [text: string, kind: string][][];
  element: string;
}

export interface Scene {
  block: number[];
  remarks: string[];
  hasOrigin: boolean;
  /** A row of the source, or -1. */
  marked: number;
  /** Those that the block assigns. A stale one has no value in this turn, and shows another's. */
  variables: Record<number, { type: string; range: string; stale: boolean }>;
  value: Value | null;
}

export interface State {
  grid: number[];
  /** JSON of the rows. */
  source: string;
}
