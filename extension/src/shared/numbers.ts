export const clamp = (x: number, low: number, high: number): number => Math.min(Math.max(x, low), high);

export const counted = (n: number): string => Math.round(n).toLocaleString("en-US");

export function timeText(ns: number, digits = 3): string {
  const units = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]] as const;
  const [scale, unit] = units.find(([least]) => ns >= least) ?? [1, "ns"];
  return `${Number((ns / scale).toPrecision(digits))} ${unit}`;
}
