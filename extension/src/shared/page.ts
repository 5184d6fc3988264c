/**
 * All that is page-wide. Each widget runs its own copy of its bundle, so they can meet only here.
 * The widgets in saved notebooks use these names too.
 */

import type { Library } from "../widgets/charts/bokeh";

export interface Loading {
  loaded: Promise<Library>;
  resolve(library: Library): void;
  /** It is there from the start of a load, unless that fails. */
  script?: HTMLScriptElement;
  /** When a kernel was last asked for the script. */
  asked?: number;
}

/**
 * The extension sets `gpulabBokehUrl`, to where the server has Bokeh. A click on a finding sets
 * `gpulabWantsFocus`, and the Values view that answers takes the keyboard.
 */
export const page: Window & { gpulabBokehUrl?: string; gpulabBokeh?: Loading; gpulabWantsFocus?: boolean } = window;
