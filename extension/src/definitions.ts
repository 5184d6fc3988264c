/** Finds the kernels in a cell's text, so that they are listed before they have run. */

/** `first` and `last` are line numbers. */
export interface Definition {
  name: string;
  first: number;
  last: number;
}

const PYTHON_NOT_CODE = /#.*|"""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'/g;
// A decorator, its function, and the lines that are blank, indented further or close its header.
const TILE_KERNEL = /^([ \t]*)@(?:\w+\.)*kernel\b[^]*?^\1def\s+([\p{ID_Continue}]+).*(?:\n(?:\1[ \t)].*|[ \t]*$))*/gmu;
const CPP_NOT_CODE =
  /\/\/.*|\/\*[^]*?\*\/|"(?:\\.|[^"\\\n])*"|#\s*if\s+0\b[^]*?#\s*(?:endif|else)|#(?:\\\n|.)*|__\w+__\s*\([^)]*\)/g;
const CUDA_KERNEL = /\b(__global__)\b[^(;{]*?(\w+)\s*\([^;{]*\{/g;

export const isCuda = (source: string): boolean => /^\s*%%cuda\b/.test(source);

/** The text without its comments and strings. Lines keep their numbers. */
function codeOf(source: string): string {
  return source.replace(isCuda(source) ? CPP_NOT_CODE : PYTHON_NOT_CODE, (text) => text.replace(/./g, " "));
}

export function definitions(source: string): Definition[] {
  const code = codeOf(source);
  const lineAt = (index: number) => code.slice(0, index).split("\n").length;
  return [...code.matchAll(isCuda(source) ? CUDA_KERNEL : TILE_KERNEL)].map((found) => ({
    name: found[2],
    first: lineAt(found.index),
    last: lineAt(found.index + found[0].length),
  }));
}
