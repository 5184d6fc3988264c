/** Tells the views where the server has Bokeh. Asking the kernel would wait for a running cell. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";

export const bokeh: JupyterFrontEndPlugin<void> = {
  id: "gpulab:bokeh",
  description: "Lets gpulab's plots load Bokeh from the Jupyter server.",
  autoStart: true,
  activate({ serviceManager }) {
    Object.assign(window, { gpulabBokehUrl: `${serviceManager.serverSettings.baseUrl}gpulab/bokeh.js` });
  },
};
