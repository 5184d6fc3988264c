// The graph view: the two panes, the replay's controls, and the tip under the pointer.

const STATES = ["waiting", "ready", "running", "done"];
const REPLAY_MS = 6000, SCRUB_STEPS = 1000;

class GraphView {
  share = 1;  // of the run, at which the replay stands
  showsPath = false;

  constructor(model) {
    this.model = model;
    for (const name of ["about", "status", "shape", "marks", "states", "timeline"]) {
      follow(model, name, () => {
        this[name] = decoded(model.get(name));
        this.redraw();
      });
    }
    model.on("msg:custom", (details) => {
      if (this.hovered && details.task === this.hovered.task) this.showTip({ ...this.hovered, ...details });
    });
    this.dag = new DagPane(this);
    this.schedule = new TimelinePane(this);
    this.element = this.build();
  }

  get moment() { return this.share * (this.status.now ?? 0); }
  colour(number) { return this.about.colours[Math.min(number, this.about.colours.length - 1)]; }

  // How strongly to draw a mark, while a selection or the critical path stands out.
  emphasis(flags) {
    const wanted = (this.status.selection ? ANCESTOR : 0) | (this.showsPath ? CRITICAL : 0);
    return !wanted || flags & (wanted | FAILED) ? 1 : 0.22;
  }

  build() {
    const { heading, names, colours, tasks } = this.about;
    this.phase = html("b", { class: "gpulab-phase" });
    this.play = html("button", { onclick: () => this.setPlaying(!this.playing) }, "Play");
    const oninput = () => {
      this.setPlaying(false);
      this.share = this.scrubber.value / SCRUB_STEPS;
    };
    this.scrubber = html("input", { type: "range", max: SCRUB_STEPS, "aria-label": "Time", oninput });
    this.speed = html(
      "select", { "aria-label": "Speed", onchange: () => this.redraw() },
      ...[0.1, 0.25, 1, 4].map((speed) => new Option(`${speed}×`, speed, speed === 1, speed === 1)),
    );
    this.pace = html("small");
    const togglePath = ({ target }) => {
      target.setAttribute("aria-pressed", this.showsPath = !this.showsPath);
      this.redraw();
    };
    const path = html("button", { "aria-pressed": false, onclick: togglePath }, "Critical path");
    this.replay = html("span", { class: "gpulab-replay" }, this.play, this.scrubber, this.speed, path);
    this.progress = html("progress", { max: Math.max(tasks, 1), "aria-label": "Tasks done" });
    this.count = html("span", { class: "gpulab-count" });
    this.controls = html("div", { class: "gpulab-bar" }, this.phase, this.progress, this.count, this.pace, this.replay);
    const entry = (name, attributes) => html("span", {}, html("i", attributes), name);
    const shown = names.length > colours.length ? [...names.slice(0, colours.length - 1), "others"] : names;
    this.key = html("span", { class: "gpulab-states" }, ...STATES.map((s) => entry(s, { class: `gpulab-${s}` })));
    const legend = shown.map((name, n) => entry(name, { style: `background:${colours[n]}` }));
    this.sentence = html("div", { class: "gpulab-sentence" });
    this.error = html("div", { class: "gpulab-error" });
    this.tip = html("div", { class: "gpulab-tip", role: "tooltip", hidden: "" });
    return html(
      "div", { class: "gpulab-view gpulab-graph" },
      html("div", { class: "gpulab-heading" }, heading), this.controls,
      html("div", { class: "gpulab-panes" }, this.dag.element, this.schedule.element),
      html("div", { class: "gpulab-legend" }, ...legend, this.key), this.sentence, this.error, this.tip,
    );
  }

  setPlaying(playing) {
    if (playing && this.share >= 1) this.share = 0;
    this.playing = playing;
    this.lastFrame = performance.now();
    this.play.textContent = playing ? "Pause" : "Play";
    this.redraw();
  }

  redraw(retried = false) {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if (this.playing) {
        const elapsed = performance.now() - this.lastFrame;
        this.share = Math.min(this.share + elapsed * this.speed.value / REPLAY_MS, 1);
        this.setPlaying(this.share < 1);
      }
      // JupyterLab hides the page for a frame while it changes the theme.
      if (this.element.clientWidth) this.draw();
      else if (!retried) setTimeout(() => this.redraw(true), 200);
    });
  }

  draw() {
    const { phase, now, done, bound, error, selection } = this.status;
    for (const part of [this.controls, this.schedule.element, this.key]) part.hidden = phase === "graph";
    this.replay.hidden = this.pace.hidden = phase !== "replay";
    const tally = this.dag.draw();
    if (phase !== "graph") this.schedule.draw();
    // The marks give the exact count only if they are all the tasks.
    const finished = this.share === 1 ? done ?? 0
      : !this.shape.grouped && this.shape.x.length === this.about.tasks ? tally.done ?? 0
      : this.timeline.done[Math.floor(this.share * SCRUB_STEPS) - 1] ?? 0;
    this.phase.textContent = phase === "live" ? "Live" : "Replay";
    this.progress.value = finished;
    this.count.textContent = `${counted(finished)} of ${counted(this.about.tasks)} done at ${timeText(this.moment)}`;
    this.scrubber.value = this.share * SCRUB_STEPS;
    const slowdown = REPLAY_MS * 1e6 / this.speed.value / now, ratio = Math.max(slowdown, 1 / slowdown);
    this.pace.textContent = `plays ${Number(ratio.toPrecision(2)).toLocaleString("en-US")}× ${slowdown < 1 ? "faster" : "slower"} than the run`;
    this.sentence.textContent = [bound, selection].filter(Boolean).join(" ");
    this.error.textContent = error ?? "";
    Object.assign(this.element.dataset, { phase, states: JSON.stringify(tally) });
  }

  select(task) {
    setTrait(this.model, "selected", task ?? -1);
  }

  hover(found, event) {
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

  showTip({ key, count, state, start, end, worker, value, launch, function: number }) {
    const lines = [
      [this.about.names[number], state, worker].filter(Boolean).join(" · "),
      end !== undefined ? `${timeText(start, 6)} to ${timeText(end, 6)} (${timeText(end - start)})`
        : start !== undefined && `from ${timeText(start, 6)}`,
      value && `= ${value}`,
      ...(launch?.split("\n") ?? []),
    ];
    const title = html("b", {}, count ? `${counted(count)} tasks` : key ?? "");
    this.tip.replaceChildren(title, ...lines.filter(Boolean).map((line) => html("div", {}, line)));
  }
}

export default {
  async render({ model, el }) {
    await keepListening(model);
    const view = new GraphView(model);
    el.append(view.element);
    const sizes = new ResizeObserver(() => view.redraw()), themes = new MutationObserver(() => view.redraw());
    sizes.observe(view.element);
    themes.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
    return () => {
      view.playing = false;
      sizes.disconnect();
      themes.disconnect();
    };
  },
};
