/** A failure of a run in the page, as one line for the viewer. */

/** Its message is ready to show. It is known by its name, since each bundle has its own class. */
export class Trouble extends Error {
  name = "Trouble";
}

export const firstLine = (text: string): string => text.trim().split("\n")[0];

export const lineFor = (error: unknown): string =>
  error instanceof Error && error.name === "Trouble" ? error.message : `WebGPU failed with ${firstLine(String(error))}`;
