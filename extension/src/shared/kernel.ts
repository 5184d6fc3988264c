import type { Kernel } from "@jupyterlab/services";

/** Whether a kernel with this status has lost all that it held. */
export const isLost = (status: Kernel.Status): boolean => ["restarting", "autorestarting", "dead"].includes(status);
