/** Times a launch, and first makes sure that it won't hold the viewer's GPU for long. */

import { clamp, counted, timeText } from "../../shared/numbers";
import { checked, type Grid, type Job, type Launch, type Step } from "./launch";
import type { Session } from "./session";
import { Trouble } from "./trouble";

/** `PageTimes.of` in gpulab/notebook/page_reports.py reads this. */
export interface Times {
  /** Each is the mean of `repeats` launches. */
  samples_us: number[];
  repeats: number;
  timestamps: boolean;
}

/** Gives the milliseconds that a pass takes. */
type Clock = (step: Step) => Promise<number>;

const GROWTH = 4;
const BUDGET_MS = 500;
// A GPU that has idled has a low clock. An H100's rises after 0.3 s of work with no gaps.
const WARM_UP_MS = 400;
const [LEAST_SAMPLES, MOST_SAMPLES, MOST_REPEATS] = [3, 25, 2048];
// Chrome rounds timestamps to about 0.1 ms, and the page hears of finished work some ms late.
const [STAMPED_BATCH_MS, PAGE_BATCH_MS] = [10, 50];

function submit(device: GPUDevice, step: Step, options?: GPUComputePassDescriptor, after?: (encoder: GPUCommandEncoder) => void) {
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass(options);
  step(pass);
  pass.end();
  after?.(encoder);
  const commands = encoder.finish();
  const start = performance.now();
  device.queue.submit([commands]);
  return device.queue.onSubmittedWorkDone().then(() => performance.now() - start);
}

function pageClock(session: Session, job: Job): Clock {
  return (step) => session.waitFor(checked(session, () => submit(session.device, step)), job.patience_ms);
}

function stampedClock(session: Session, job: Job): Clock {
  const { device, waitFor } = session;
  const { QUERY_RESOLVE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const querySet = device.createQuerySet({ type: "timestamp", count: 2 });
  const [resolved, readable] = [QUERY_RESOLVE | COPY_SRC, MAP_READ | COPY_DST].map((usage) => device.createBuffer({ size: 16, usage }));
  const timestampWrites = { querySet, beginningOfPassWriteIndex: 0, endOfPassWriteIndex: 1 };
  const fetch = (encoder: GPUCommandEncoder) => {
    encoder.resolveQuerySet(querySet, 0, 2, resolved, 0);
    encoder.copyBufferToBuffer(resolved, 0, readable, 0, 16);
  };
  return async (step) => {
    await waitFor(checked(session, () => submit(device, step, { timestampWrites }, fetch)), job.patience_ms);
    await waitFor(readable.mapAsync(GPUMapMode.READ), job.patience_ms);
    const [start, end] = new BigUint64Array(readable.getMappedRange());
    readable.unmap();
    return Number(end - start) / 1e6;
  };
}

const countOf = ([x, y, z]: Grid): number => x * y * z;

/**
 * Work that was submitted can't be called back, and a GPU that is busy for seconds freezes the screen.
 * So this runs ever more of the first blocks, and stops before a step that could pass the limit.
 */
export async function requireBrief(session: Session, job: Job, { launch, restore }: Launch): Promise<void> {
  const clock = pageClock(session, job);
  const most = job.dispatches[0].workgroups;
  const total = job.dispatches.reduce((sum, { workgroups }) => sum + countOf(workgroups), 0);
  for (let blocks: Grid = [1, 1, 1]; ; ) {
    const now = blocks;
    const axis = now.findIndex((count, i) => count < most[i]);
    blocks = now.map((count, i) => (i === axis ? Math.min(GROWTH * count, most[i]) : count)) as Grid;
    const next = axis < 0 ? total : countOf(blocks);
    if (next === countOf(now)) return;
    const step: Step = (pass) => {
      restore?.(pass);
      launch(pass, now);
    };
    const fits = (ms: number) => (ms * next) / countOf(now) <= job.limit_ms;
    let ms = await clock(step);
    // A first run may include the driver's compile, and any may meet a busy machine.
    if (!fits(ms) && ms <= job.limit_ms) ms = Math.min(ms, await clock(step));
    if (!fits(ms)) {
      throw new Trouble(
        `${counted(countOf(now))} of the ${counted(total)} blocks took ${timeText(1e6 * ms)}, and a launch may hold ` +
          `this adapter for ${timeText(1e6 * job.limit_ms)}. The rest weren't run. Launch the kernel on less work.`,
      );
    }
    if (axis < 0) return;
  }
}

export async function time(session: Session, job: Job, { launch, restore }: Launch): Promise<Times> {
  const timestamps = session.device.features.has("timestamp-query");
  const clock = (timestamps ? stampedClock : pageClock)(session, job);
  const batchMs = timestamps ? STAMPED_BATCH_MS : PAGE_BATCH_MS;
  const batch = (repeats: number, launches: boolean) =>
    clock((pass) => {
      for (let i = 0; i < repeats; i++) {
        restore?.(pass);
        if (launches) launch(pass);
      }
    });
  let repeats = 1;
  let began = performance.now();
  const warmAt = began + (session.facts.fallback ? 0 : WARM_UP_MS);
  let ms = await batch(repeats, true);
  for (;;) {
    // The page's own clock also ends the growth, in case a driver's timestamps stand still.
    if (ms < batchMs && repeats < MOST_REPEATS && performance.now() - began < BUDGET_MS / 2) {
      repeats = Math.min(Math.ceil(repeats * clamp((1.2 * batchMs) / Math.max(ms, 0.1), 2, 8)), MOST_REPEATS);
    } else if (began >= warmAt) break;
    began = performance.now();
    ms = await batch(repeats, true);
  }
  const least = ms > BUDGET_MS ? 1 : LEAST_SAMPLES;
  const samples_us: number[] = [];
  for (;;) {
    // The same batch with no launch has the cost of the restoring, and the lag of the page's clock.
    const rest = restore || !timestamps ? await batch(repeats, false) : 0;
    samples_us.push((1000 * (ms - rest)) / repeats);
    const enough = performance.now() - began < BUDGET_MS ? MOST_SAMPLES : least;
    if (samples_us.length >= enough) return { samples_us, repeats, timestamps };
    ms = await batch(repeats, true);
  }
}
