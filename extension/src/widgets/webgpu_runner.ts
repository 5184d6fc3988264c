/** The part of webgpu.ts that carries out a job. It comes with the job, so that no notebook saves it. */

import { compile, type Job, load, type Upload } from "./webgpu/launch";
import type { Session } from "./webgpu/session";
import { requireBrief, time, type Times } from "./webgpu/timing";

// The tests compile and run kernels without timing them.
export { compile, load };

export async function run(session: Session, job: Job, uploads: Upload[]): Promise<{ answer: ArrayBuffer[]; times: Times }> {
  // Two runs at once, even in different tabs, would spoil each other's times.
  return navigator.locks.request("gpulab-webgpu", async () => {
    const launch = await load(session, job, uploads);
    await requireBrief(session, job, launch);
    return { answer: await launch.answer(), times: await time(session, job, launch) };
  });
}
