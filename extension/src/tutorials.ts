/** The launcher card. gpulab/notebook/server.py copies the tutorials. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ILauncher } from "@jupyterlab/launcher";
import { ServerConnection } from "@jupyterlab/services";

import { icon } from "./icon";

const COMMAND = "gpulab:open-tutorials";

export const tutorials: JupyterFrontEndPlugin<void> = {
  id: "gpulab:tutorials",
  description: "Adds a launcher card that opens gpulab's tutorials.",
  autoStart: true,
  optional: [ILauncher],
  activate({ commands, serviceManager }, launcher: ILauncher | null) {
    commands.addCommand(COMMAND, {
      label: "gpulab tutorials",
      caption: "Learn to write GPU kernels, with or without a GPU",
      describedBy: { args: { type: "object", properties: {} } },
      icon,
      async execute() {
        const settings = serviceManager.serverSettings;
        const url = `${settings.baseUrl}gpulab/tutorials`;
        const response = await ServerConnection.makeRequest(url, { method: "POST" }, settings);
        if (!response.ok) throw await ServerConnection.ResponseError.create(response);
        const { path } = await response.json();
        await commands.execute("filebrowser:go-to-path", { path });
        return commands.execute("docmanager:open", { path });
      },
    });
    // A card among the notebooks is drawn as a kernel's, which ignores its command's icon.
    const kernelIconUrl = `data:image/svg+xml,${encodeURIComponent(icon.svgstr)}`;
    launcher?.add({ command: COMMAND, category: "Notebook", rank: 50, kernelIconUrl });
  },
};
