/** What the kernel sends. gpulab/notebook/views/graph_scenes.py makes the arrays. Times are in ns. */

import type { Bytes, Model } from "../../shared/model";

/** A mark's flags. */
export const ANCESTOR = 1, CRITICAL = 2, FAILED = 4, SELECTED = 8;

const ARRAYS = { f4: Float32Array, f8: Float64Array, i4: Int32Array, u1: Uint8Array };
type Dtype = keyof typeof ARRAYS;

interface Packed<Of extends Dtype = Dtype> {
  dtype: Of;
  bytes: Bytes;
}

type Decoded<Trait> = {
  [Key in keyof Trait]: Trait[Key] extends Packed<infer Of> ? InstanceType<(typeof ARRAYS)[Of]> : Trait[Key];
};

interface About {
  heading: string;
  tasks: number;
  /** Of the functions. */
  names: string[];
  colours: string[];
  pitch: [x: number, y: number];
  /** Whether a click opens a task's panel. */
  opens: boolean;
  /** On what fusion has merged, and what it hasn't. */
  notes: string[];
}

interface Status {
  phase: "graph" | "live" | "replay";
  now?: number;
  done?: number;
  clock?: string;
  bound?: string;
  error?: string | null;
  selection?: string | null;
}

/** The marks in the window, each a task or a group of them, in the unit square. */
interface Shape {
  grouped: boolean;
  size: [width: number, height: number];
  x: Packed<"f4">;
  y: Packed<"f4">;
  count: Packed<"i4">;
  task: Packed<"i4">;
  function: Packed<"i4">;
  /** For each group, each colour's share of 255. */
  mix: Packed<"u1">;
  /** For each edge, the x and y of both ends. */
  lines: Packed<"f4">;
  keys: string[];
  /** After fusion: for each mark, how many launches were merged into it, or 0. */
  parts: Packed<"u1">;
  /** After fusion: for each edge, which of `reasons` keeps its two launches apart. */
  reason: Packed<"i4">;
  reasons: string[];
}

/** What a timeline has in either form. */
interface Lanes {
  period: [first: number, last: number];
  lanes: string[];
  capacity: number;
  /** For each bin of the period. */
  running: Packed<"f4">;
  /** By each thousandth of the run. */
  done: Packed<"i4">;
  /** For each bar, or each lane's bins. */
  flags: Packed<"u1">;
}

interface PackedDensity extends Lanes {
  grouped: true;
  density: Packed<"u1">;
}

interface PackedBars extends Lanes {
  grouped: false;
  task: Packed<"i4">;
  function: Packed<"i4">;
  start: Packed<"f8">;
  end: Packed<"f8">;
  top: Packed<"f4">;
  height: Packed<"f4">;
}

export type Density = Decoded<PackedDensity>;
export type Bars = Decoded<PackedBars>;
export type Timeline = Density | Bars;

/** The traits that the kernel sets. The last two are empty until there is a run. */
interface Sent {
  about: About;
  status: Status;
  shape: Shape;
  marks: Record<"flags" | "lines", Packed<"u1">>;
  states: Record<"ready" | "start" | "end", Packed<"f8">> | { end?: undefined };
  timeline: PackedDensity | PackedBars | { lanes?: undefined };
}

/** The traits that the page sets. `window` is [left, right, top, bottom], and `period` the first two. */
interface Chosen {
  window: number[];
  period: number[];
  selected: number;
}

/** The answer to a task's number. */
export interface Details {
  task?: number;
  key?: string;
  launch?: string;
  start?: number;
  end?: number;
  worker?: string;
  value?: string | null;
}

export type GraphModel = Model<Sent & Chosen, number, Details>;
export type Scene = { [Name in keyof Sent]: Decoded<Sent[Name]> };

export const SENT: (keyof Sent)[] = ["about", "status", "shape", "marks", "states", "timeline"];

const isPacked = (value: unknown): value is Packed => value instanceof Object && "dtype" in value;

const unpacked = ({ dtype, bytes: { buffer, byteOffset, byteLength } }: Packed) =>
  new ARRAYS[dtype](buffer.slice(byteOffset, byteOffset + byteLength));

/** The traits, with each of their buffers as a typed array. */
export function sceneOf(model: GraphModel): Scene {
  const decoded = (trait: object) =>
    Object.fromEntries(Object.entries(trait).map(([key, value]) => [key, isPacked(value) ? unpacked(value) : value]));
  return Object.fromEntries(SENT.map((name) => [name, decoded(model.get(name))])) as Scene;
}
