async function inflate(bytes) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

export default {
  async render({ model, el }) {
    await keepListening(model);
    const select = (row) => setTrait(model, "selected", row);
    const sourceRows = model.get("source").map(([line, text], row) =>
      html(
        "div",
        { "data-line": line, onclick: () => select(row) },
        html("span", { class: "gpulab-number" }, String(line)),
        text,
      ),
    );
    const source = html("div", { class: "gpulab-code gpulab-source" }, ...sourceRows);
    const listing = html("div", { class: "gpulab-code gpulab-listing" });
    const buttons = model
      .get("languages")
      .map((name) => html("button", { onclick: () => setTrait(model, "language", name) }, name));
    const count = html("small");
    const bar = html("div", { class: "gpulab-bar" }, ...buttons, count);
    el.append(html("div", { class: "gpulab-view" }, bar, html("div", { class: "gpulab-split" }, source, listing)));

    let rows = [];
    const reveal = (pane, nodes) => {
      const inSight = (node) =>
        node.offsetTop >= pane.scrollTop && node.offsetTop < pane.scrollTop + pane.clientHeight - 16;
      if (nodes.length && !nodes.some(inSight)) pane.scrollTop = nodes[0].offsetTop - 32;
    };
    const mark = () => {
      const selected = model.get("selected");
      sourceRows.forEach((node, row) => node.classList.toggle("gpulab-marked", row === selected));
      const marked = [...listing.children].filter((node, i) =>
        node.classList.toggle("gpulab-marked", rows[i][1].includes(selected)),
      );
      count.textContent =
        selected < 0
          ? "Click a line on either side to see its counterpart."
          : `${marked.length} of ${rows.length} lines come from line ${model.get("source")[selected][0]}.`;
      reveal(listing, marked);
      reveal(source, selected < 0 ? [] : [sourceRows[selected]]);
    };
    model.on("change:selected", mark);
    follow(model, "language", () =>
      buttons.forEach((b) => b.setAttribute("aria-pressed", b.textContent === model.get("language"))),
    );
    follow(model, "listing", async () => {
      const bytes = model.get("listing");
      if (!bytes?.byteLength) return;
      const inflated = await inflate(bytes);
      if (bytes !== model.get("listing")) return;
      rows = inflated;
      const line = ([text, origins]) => html("div", { onclick: () => select(origins[0] ?? -1) }, text);
      listing.replaceChildren(...rows.map(line));
      const used = new Set(rows.flatMap(([, origins]) => origins));
      sourceRows.forEach((node, row) => node.classList.toggle("gpulab-unused", !used.has(row)));
      mark();
    });
  },
};
