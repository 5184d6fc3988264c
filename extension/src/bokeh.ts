/** Tells the views where the server has Bokeh. Asking the kernel would wait for a running cell. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";

import { page } from "./shared/page";

export const bokeh: JupyterFrontEndPlugin<void> = {
  id: "gpulab:bokeh",
  description: "Lets gpulab's plots load Bokeh from the Jupyter server.",
  autoStart: true,
  activate({ serviceManager }) {
    page.gpulabBokehUrl = `${serviceManager.serverSettings.baseUrl}gpulab/bokeh.js`;
  },
};
