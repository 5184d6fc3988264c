import type { JupyterFrontEndPlugin } from "@jupyterlab/application";

import { bokeh } from "./bokeh";
import { highlighting } from "./highlighting";
import { kernels } from "./kernels";
import { marks } from "./marks";
import { saved } from "./saved";
import { status } from "./status";
import { tutorials } from "./tutorials";

const plugins: JupyterFrontEndPlugin<void>[] = [status, kernels, marks, saved, highlighting, tutorials, bokeh];
export default plugins;
