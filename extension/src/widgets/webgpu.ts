/** A button that runs a launch on the viewer's GPU. gpulab/notebook/views/page_button.py is the other end. */

import type { WidgetModel } from "@jupyter-widgets/base";

import { html } from "../shared/dom";
import { type Bytes, keepListening, type Model, ownModel, type Widget } from "../shared/model";
import type { Job, Stretch, Upload } from "./webgpu/launch";
import { openSession, type Session } from "./webgpu/session";
import { lineFor } from "./webgpu/trouble";
import type * as Runner from "./webgpu_runner";

// The tests open a session on a plain page.
export { openSession };

/**
 * Every page with the notebook open gets each message, and `ticket` says whose run it is about.
 * A job's buffer is the runner's script.
 */
type Message = { ticket: string } & (
  | { kind: "heard" }
  | { kind: "bytes"; stretch: Stretch }
  | { kind: "job"; job: Job }
  | { kind: "end"; text: string }
);

// Each widget runs its own copy of this module, so these are shared by just the views of one.
const views = new Set<() => void>();
let [busy, status] = [false, ""];

function say(text: string): void {
  status = text;
  views.forEach((draw) => draw());
}

async function converse(own: WidgetModel, session: Session): Promise<void> {
  const ticket = crypto.randomUUID();
  const send = (message: object, ...buffers: ArrayBuffer[]) => own.send({ ticket, ...message }, {}, buffers);
  const uploads: Upload[] = [];
  let give!: (given: [Job, Bytes]) => void;
  let end!: (text: string) => void;
  const given = new Promise<[Job, Bytes]>((resolve) => (give = resolve));
  const ended = new Promise<string>((resolve) => (end = resolve));
  const hear = (message: Message, [bytes]: Bytes[]) => {
    if (message.ticket !== ticket) return;
    if (message.kind === "heard") say("Python is compiling the kernel, and working out the right answer…");
    else if (message.kind === "bytes") uploads.push([message.stretch, bytes]);
    else if (message.kind === "job") give([message.job, bytes]);
    else end(message.text);
  };
  const leave = () => end("The cell has run again, or its Python kernel is gone.");
  const look = () => own.comm_live || leave();
  const listeners = Object.entries({ "msg:custom": hear, "comm:close": leave, comm_live_update: look });

  const work = async () => {
    say("Waiting for Python, which answers once no cell is running…");
    send({ kind: "ask", adapter: session.facts });
    const [job, script] = await session.waitFor(given);
    say("Running…");
    const url = URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
    const runner: typeof Runner = await import(url).finally(() => URL.revokeObjectURL(url));
    const { answer, times } = await runner.run(session, job, uploads);
    say("Waiting for Python to check the answer…");
    answer.forEach((bytes) => send({ kind: "bytes" }, bytes));
    send({ kind: "ran", times });
    return ended;
  };

  for (const [event, listener] of listeners) own.on(event, listener);
  try {
    say(await Promise.race([ended, work()]));
  } catch (error) {
    if (own.comm_live) send({ kind: "failed" });
    throw error;
  } finally {
    for (const [event, listener] of listeners) own.off(event, listener);
  }
}

async function press(own: WidgetModel): Promise<void> {
  if (busy) return;
  busy = true;
  say("Asking the browser for its GPU…");
  let session: Session | undefined;
  try {
    await converse(own, (session = await openSession()));
  } catch (error) {
    status = lineFor(error);
  }
  session?.device.destroy();
  busy = false;
  say(status);
}

export default {
  async render({ model, el }) {
    await keepListening(model);
    // A run outlives the view that began it, so it listens to the model itself.
    const own = await ownModel(model);
    const button = html(
      "button",
      {
        class: "jupyter-button",
        style: "flex:none",
        title: "Sends the launch's arrays to this page, and runs its WGSL with the browser's WebGPU",
        "data-lm-suppress-shortcuts": true,
        onclick: () => press(own),
      },
      "Run on this browser's GPU",
    );
    const line = html("span", { role: "status" });
    const style = "display:flex;align-items:center;gap:10px;margin:6px 2px;color:var(--jp-ui-font-color1)";
    el.append(html("div", { class: "gpulab-webgpu", style }, button, line));
    const draw = () => {
      // A button that is really disabled would lose the keyboard's focus.
      button.ariaDisabled = String(busy);
      button.style.opacity = busy ? "0.6" : "";
      line.textContent = status;
    };
    views.add(draw);
    draw();
    return () => void views.delete(draw);
  },
} satisfies Widget<Model<object>>;
