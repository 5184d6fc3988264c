/** Opens the viewer's GPU for one run, and turns each way in which it can fail into a line. */

import { firstLine, Trouble } from "./trouble";

/** `PageAdapter.of` in gpulab/notebook/page_reports.py reads this. */
export interface AdapterFacts {
  names: string[];
  fallback: boolean;
  limits: Record<string, number>;
}

const LIMITS = [
  "maxComputeInvocationsPerWorkgroup",
  "maxComputeWorkgroupSizeX",
  "maxComputeWorkgroupStorageSize",
  "maxStorageBuffersPerShaderStage",
  "maxStorageBufferBindingSize",
  "maxBufferSize",
] as const;

export interface Session {
  device: GPUDevice;
  facts: AdapterFacts;
  /** The work's result, unless the device is lost first or `patienceMs` pass. */
  waitFor<T>(work: Promise<T>, patienceMs?: number): Promise<T>;
}

export async function openSession(): Promise<Session> {
  if (!isSecureContext) throw new Trouble("WebGPU needs a secure page. Open this one by HTTPS, or on localhost.");
  if (!navigator.gpu) throw new Trouble("This browser has no WebGPU, or has it turned off.");
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Trouble("This browser has WebGPU, but offers no adapter. Its GPU may be turned off or blocked.");
  const limits = Object.fromEntries(LIMITS.map((name) => [name, adapter.limits[name]]));
  const requiredFeatures = (["timestamp-query"] as const).filter((name) => adapter.features.has(name));
  const device = await adapter.requestDevice({ requiredFeatures, requiredLimits: limits });
  // Older browsers have no `info`, and tell of a fallback on the adapter itself.
  const info: Partial<GPUAdapterInfo> = adapter.info ?? {};
  const names = info.description ? [info.description] : [info.vendor, info.architecture, info.device];
  const fallback = Boolean(info.isFallbackAdapter ?? Reflect.get(adapter, "isFallbackAdapter"));
  const lost = device.lost.then(({ message }) => {
    throw new Trouble(`The browser lost its GPU device. ${firstLine(message)}`.trim());
  });
  lost.catch(() => {}); // Every run ends by destroying its device.

  async function waitFor<T>(work: Promise<T>, patienceMs?: number): Promise<T> {
    let timer: number | undefined;
    const late = new Promise<never>((_, reject) => {
      if (patienceMs === undefined) return;
      const text = `The GPU gave no answer in ${patienceMs / 1000} s, so the page gave up. Look for a loop that may never end.`;
      timer = setTimeout(() => reject(new Trouble(text)), patienceMs);
    });
    try {
      return await Promise.race([lost, work, late]);
    } catch (error) {
      // Work that a loss breaks may fail just before the loss is told, and with a vaguer message.
      await Promise.race([lost, new Promise((resolve) => setTimeout(resolve, 100))]);
      throw error;
    } finally {
      clearTimeout(timer);
    }
  }

  return { device, facts: { names: names.map((name) => name ?? ""), fallback, limits }, waitFor };
}
