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

// Calls `draw` now and whenever one of the traits changes. Spaces part their names.
function follow(model, names, draw) {
  for (const name of names.split(" ")) model.on(`change:${name}`, draw);
  draw();
}

// The widget manager's model, of which anywidget gives a module only a part.
const ownModel = (model) => model.widget_manager.get_model(model.get("_own_id"));

// anywidget gives a model two seconds to start. If a busy browser takes longer, it still draws the
// widget, but fails on every later message. Then this takes the messages past it, and catches up.
async function keepListening(model) {
  const own = await ownModel(model);
  try {
    await own._handle_comm_msg?.({ content: { data: {} } });
  } catch {
    const plain = Object.getPrototypeOf(Object.getPrototypeOf(own));
    own._handle_comm_msg = plain._handle_comm_msg.bind(own);
    own.comm?.on_msg(own._handle_comm_msg);
    own.comm?.send({ method: "request_state" });
  }
}
