/** The graph view: the two panes, the replay's controls, and the tip under the pointer. */

import { type Attributes, html, prose } from "../../shared/dom";
import { follow, setTrait } from "../../shared/model";
import { clamp, counted, timeText } from "../../shared/numbers";
import { DagPane } from "./dag";
import type { Found } from "./pane";
import { ANCESTOR, CRITICAL, FAILED, type GraphModel, type Scene, sceneOf, SENT } from "./state";
import { TimelinePane } from "./timeline";

const STATES = ["waiting", "ready", "running", "done"];
const REPLAY_MS = 6000, SCRUB_STEPS = 1000;

const entry = (name: string, attributes: Attributes) => html("span", {}, html("i", attributes), name);

export class GraphView {
  readonly element: HTMLElement;
  scene: Scene;
  playing = false;
  showsPath = false;
  /** Of the run, at which the replay stands. */
  private share = 1;
  private lastFrame = 0;
  private drawsSoon = false;
  private hovered: Found | null = null;

  private readonly dag: DagPane;
  private readonly schedule: TimelinePane;
  private readonly play = html("button", { onclick: () => this.setPlaying(!this.playing) }, "Play");
  private readonly scrubber = html("input", {
    type: "range", max: SCRUB_STEPS, "aria-label": "Time", oninput: () => this.scrub(),
  });
  private readonly speed = html(
    "select", { "aria-label": "Speed", onchange: () => this.redraw() },
    ...[0.1, 0.25, 1, 4].map((speed) => new Option(`${speed}×`, String(speed), speed === 1, speed === 1)),
  );
  private readonly path = html("button", { "aria-pressed": false, onclick: () => this.togglePath() }, "Critical path");
  private readonly replay = html("span", { class: "gpulab-replay" }, this.play, this.scrubber, this.speed, this.path);
  private readonly phase = html("b", { class: "gpulab-phase" });
  private readonly progress = html("progress", { "aria-label": "Tasks done" });
  private readonly count = html("span", { class: "gpulab-count" });
  private readonly pace = html("small");
  private readonly controls = html(
    "div", { class: "gpulab-bar" }, this.phase, this.progress, this.count, this.pace, this.replay,
  );
  private readonly key = html(
    "span", { class: "gpulab-states" }, ...STATES.map((state) => entry(state, { class: `gpulab-${state}` })),
  );
  private readonly sentence = html("div", { class: "gpulab-sentence" });
  private readonly error = html("div", { class: "gpulab-error" });
  private readonly tip = html("div", { class: "gpulab-tip", role: "tooltip", hidden: "" });

  constructor(readonly model: GraphModel) {
    this.scene = sceneOf(model);
    follow(model, SENT, () => {
      this.scene = sceneOf(model);
      this.redraw();
    });
    model.on("msg:custom", (details) => {
      if (this.hovered && details.task === this.hovered.task) this.showTip({ ...this.hovered, ...details });
    });
    this.dag = new DagPane(this);
    this.schedule = new TimelinePane(this);
    const { heading, names, colours, tasks, notes } = this.scene.about;
    const shown = names.length > colours.length ? [...names.slice(0, colours.length - 1), "others"] : names;
    const legend = shown.map((name, n) => entry(name, { style: `background:${colours[n]}` }));
    this.progress.max = Math.max(tasks, 1);
    this.element = html(
      "div", { class: "gpulab-view gpulab-graph" },
      html("div", { class: "gpulab-heading" }, heading), this.controls,
      html("div", { class: "gpulab-panes" }, this.dag.element, this.schedule.element),
      html("div", { class: "gpulab-legend" }, ...legend, this.key),
      html("div", { class: "gpulab-notes" }, ...notes.map((note) => html("div", {}, ...prose(note)))),
      this.sentence, this.error, this.tip,
    );
  }

  /** The length of the run so far. */
  get now(): number {
    return this.scene.status.now ?? 0;
  }

  get moment(): number {
    return this.share * this.now;
  }

  colour(number: number): string {
    const { colours } = this.scene.about;
    return colours[Math.min(number, colours.length - 1)];
  }

  /** How strongly to draw a mark, while a selection or the critical path stands out. */
  emphasis(flags: number): number {
    const wanted = (this.scene.status.selection ? ANCESTOR : 0) | (this.showsPath ? CRITICAL : 0);
    return !wanted || flags & (wanted | FAILED) ? 1 : 0.22;
  }

  private scrub(): void {
    this.setPlaying(false);
    this.share = this.scrubber.valueAsNumber / SCRUB_STEPS;
  }

  private togglePath(): void {
    this.showsPath = !this.showsPath;
    this.path.setAttribute("aria-pressed", String(this.showsPath));
    this.redraw();
  }

  private setPlaying(playing: boolean): void {
    if (playing && this.share >= 1) this.share = 0;
    this.playing = playing;
    this.lastFrame = performance.now();
    this.play.textContent = playing ? "Pause" : "Play";
    this.redraw();
  }

  private get replayMs(): number {
    return REPLAY_MS / Number(this.speed.value);
  }

  redraw(retried = false): void {
    if (this.drawsSoon) return;
    this.drawsSoon = true;
    requestAnimationFrame(() => {
      this.drawsSoon = false;
      if (this.playing) {
        this.share = Math.min(this.share + (performance.now() - this.lastFrame) / this.replayMs, 1);
        this.setPlaying(this.share < 1);
      }
      // JupyterLab hides the page for a frame while it changes the theme.
      if (this.element.clientWidth) this.draw();
      else if (!retried) setTimeout(() => this.redraw(true), 200);
    });
  }

  private draw(): void {
    const { about, shape, timeline, status: { phase, done, bound, error, selection } } = this.scene;
    for (const part of [this.controls, this.schedule.element, this.key]) part.hidden = phase === "graph";
    this.replay.hidden = this.pace.hidden = phase !== "replay";
    const tally = this.dag.draw();
    if (phase !== "graph") this.schedule.draw();
    // The marks give the exact count only if they are all the tasks.
    const finished = this.share === 1 || !timeline.lanes ? done ?? 0
      : !shape.grouped && shape.x.length === about.tasks ? tally.done ?? 0
      : timeline.done[Math.floor(this.share * SCRUB_STEPS) - 1] ?? 0;
    this.phase.textContent = phase === "live" ? "Live" : "Replay";
    this.progress.value = finished;
    this.count.textContent = `${counted(finished)} of ${counted(about.tasks)} done at ${timeText(this.moment)}`;
    this.scrubber.valueAsNumber = this.share * SCRUB_STEPS;
    const slowdown = this.replayMs * 1e6 / this.now;
    const ratio = Number(Math.max(slowdown, 1 / slowdown).toPrecision(2)).toLocaleString("en-US");
    this.pace.textContent = `plays ${ratio}× ${slowdown < 1 ? "faster" : "slower"} than the run`;
    this.sentence.textContent = [bound, selection].filter(Boolean).join(" ");
    this.error.textContent = error ?? "";
    Object.assign(this.element.dataset, { phase, states: JSON.stringify(tally) });
  }

  select(task?: number): void {
    setTrait(this.model, "selected", task ?? -1);
  }

  hover(found: Found | null, event: PointerEvent): void {
    const same = found?.task !== undefined && found.task === this.hovered?.task;
    this.tip.hidden = !found;
    if (!same) this.hovered = found;
    if (!found) return;
    if (!same) {
      this.showTip(found);
      if (found.task !== undefined) this.model.send(found.task);
    }
    const box = this.element.getBoundingClientRect();
    this.tip.style.left = `${clamp(event.clientX - box.left + 14, 0, box.width - 260)}px`;
    this.tip.style.top = `${Math.min(event.clientY - box.top + 14, box.height - 90)}px`;
  }

  private showTip({ key, count, state, start, end, worker, value, launch, reason, function: number }: Found): void {
    if (reason) return this.tip.replaceChildren(html("b", {}, "Not merged"), html("div", {}, ...prose(reason)));
    const lines = [
      [number !== undefined && this.scene.about.names[number], state, worker].filter(Boolean).join(" · "),
      start === undefined ? ""
        : end === undefined ? `from ${timeText(start, 6)}`
        : `${timeText(start, 6)} to ${timeText(end, 6)} (${timeText(end - start)})`,
      value ? `= ${value}` : "",
      ...(launch?.split("\n") ?? []),
    ];
    const title = html("b", {}, count ? `${counted(count)} tasks` : key ?? "");
    this.tip.replaceChildren(title, ...lines.filter(Boolean).map((line) => html("div", {}, line)));
  }
}
