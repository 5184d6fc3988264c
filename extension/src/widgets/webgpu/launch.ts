/** Puts a job on the device: its shader, its buffers and its dispatches. */

import type { Bytes } from "../../shared/model";
import type { Session } from "./session";
import { firstLine, Trouble } from "./trouble";

export type Grid = [x: number, y: number, z: number];
/** Bytes of one of the job's `storages`. */
export type Stretch = [storage: number, offset: number, size: number];
export type Upload = [Stretch, Bytes];

/** `PageJob.plan` in gpulab/notebook/page_jobs.py makes this. */
export interface Job {
  wgsl: string;
  /** One that is `updated` is both read and written, so a launch changes the next one's input. */
  storages: { size: number; writable: boolean; updated: boolean }[];
  dispatches: { uniforms: number[]; workgroups: Grid }[];
  /** What Python needs of the answer. */
  wanted: Stretch[];
  /** A launch that would take longer isn't made. */
  limit_ms: number;
  /** How long to wait for work that was submitted. */
  patience_ms: number;
}

export type Step = (pass: GPUComputePassEncoder) => void;

export interface Launch {
  /** The whole launch, or only that many of its first blocks. */
  launch(pass: GPUComputePassEncoder, blocks?: Grid): void;
  /** Puts back what the kernel updates in place. It is undefined if there is nothing. */
  restore?: Step;
  /** Makes the launch on fresh inputs, and gives the `wanted` bytes. */
  answer(): Promise<ArrayBuffer[]>;
}

// A buffer copy would end the pass, and timestamps are taken only at a pass's two ends.
const COPY = `@group(0) @binding(0) var<storage> a: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> b: array<vec4u>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) n: vec3u) {
for (var i = id.x; i < arrayLength(&a); i += 64 * n.x) { b[i] = a[i]; } }`;

/** WebGPU doesn't throw for a bad call. It notes the error, and goes on with an invalid object. */
export async function checked<T>({ device, waitFor }: Session, work: () => T | Promise<T>): Promise<T> {
  const filters = ["validation", "internal", "out-of-memory"] as const;
  filters.forEach((filter) => device.pushErrorScope(filter));
  const result = work();
  const error = (await waitFor(Promise.all(filters.map(() => device.popErrorScope())))).find(Boolean);
  if (error) throw new Trouble(`WebGPU refused the launch: ${firstLine(error.message)}`);
  return result;
}

export async function compile({ device, waitFor }: Session, code: string): Promise<GPUShaderModule> {
  const module = device.createShaderModule({ code });
  const { messages } = await waitFor(module.getCompilationInfo());
  const error = messages.find(({ type }) => type === "error");
  if (!error) return module;
  throw new Trouble(`This browser can't compile line ${error.lineNum} of the WGSL: ${firstLine(error.message)}`);
}

export async function load(session: Session, job: Job, uploads: Upload[]): Promise<Launch> {
  const { device, waitFor } = session;
  const { STORAGE, UNIFORM, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const pipelineOf = async (code: string, layout: GPUPipelineLayout | "auto") => {
    const compute = { module: await compile(session, code), entryPoint: "main" };
    return waitFor(device.createComputePipelineAsync({ layout, compute }));
  };
  const bound = (pipeline: GPUComputePipeline, buffers: GPUBuffer[]) =>
    device.createBindGroup({
      layout: pipeline.getBindGroupLayout(0),
      entries: buffers.map((buffer, binding) => ({ binding, resource: { buffer } })),
    });
  const filled = (size: number, usage: number, parts: [offset: number, ArrayBufferView][]) => {
    const buffer = device.createBuffer({ size, usage, mappedAtCreation: true });
    const bytes = new Uint8Array(buffer.getMappedRange());
    for (const [offset, part] of parts) bytes.set(new Uint8Array(part.buffer, part.byteOffset, part.byteLength), offset);
    buffer.unmap();
    return buffer;
  };

  // The layout is explicit, since the shader may never mention one of its bindings.
  const types: GPUBufferBindingType[] = ["uniform", ...job.storages.map(({ writable }) => (writable ? "storage" : "read-only-storage"))];
  const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
  const layout = await checked(session, () =>
    device.createPipelineLayout({ bindGroupLayouts: [device.createBindGroupLayout({ entries })] }),
  );
  const kernel = await pipelineOf(job.wgsl, layout);
  const copier = job.storages.some(({ updated }) => updated) && (await pipelineOf(COPY, "auto"));

  return checked(session, () => {
    const storages = job.storages.map(({ size, writable, updated }, index) => {
      const own = uploads.filter(([[storage]]) => storage === index);
      const first = filled(size, STORAGE | COPY_SRC, own.map(([[, offset], bytes]) => [offset, bytes]));
      const live = writable ? device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST }) : first;
      return { size, first, live, copy: copier && updated && bound(copier, [first, live]) };
    });
    const dispatches = job.dispatches.map(({ uniforms, workgroups }) => {
      const words = filled(4 * uniforms.length, UNIFORM, [[0, new Uint32Array(uniforms)]]);
      return { workgroups, group: bound(kernel, [words, ...storages.map(({ live }) => live)]) };
    });

    const launch: Launch["launch"] = (pass, blocks) => {
      pass.setPipeline(kernel);
      for (const { group, workgroups } of blocks ? dispatches.slice(0, 1) : dispatches) {
        pass.setBindGroup(0, group);
        pass.dispatchWorkgroups(...(blocks ?? workgroups));
      }
    };
    const restore: Step = (pass) => {
      for (const { size, copy } of storages) {
        if (!copier || !copy) continue;
        pass.setPipeline(copier);
        pass.setBindGroup(0, copy);
        pass.dispatchWorkgroups(Math.min(Math.ceil(size / 1024), 4096));
      }
    };
    const answer = async () => {
      const copies = await checked(session, () => {
        const encoder = device.createCommandEncoder();
        for (const { size, first, live } of storages) if (live !== first) encoder.copyBufferToBuffer(first, 0, live, 0, size);
        const pass = encoder.beginComputePass();
        launch(pass);
        pass.end();
        const targets = job.wanted.map(([storage, offset, size]) => {
          const target = device.createBuffer({ size, usage: MAP_READ | COPY_DST });
          encoder.copyBufferToBuffer(storages[storage].live, offset, target, 0, size);
          return target;
        });
        device.queue.submit([encoder.finish()]);
        return targets;
      });
      await waitFor(Promise.all(copies.map((copy) => copy.mapAsync(GPUMapMode.READ))), job.patience_ms);
      // The mapped bytes go with the device.
      return copies.map((copy) => copy.getMappedRange().slice(0));
    };
    return { launch, answer, restore: copier ? restore : undefined };
  });
}
