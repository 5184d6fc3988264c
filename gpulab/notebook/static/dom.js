// Helpers that each view's module begins with. Text always goes in as text, never as HTML.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function setTrait(model, name, value) {
  model.set(name, value);
  model.save_changes();
}

// Calls `draw` now and whenever the trait changes.
function follow(model, name, draw) {
  model.on(`change:${name}`, draw);
  draw();
}
