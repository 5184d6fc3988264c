/** Makes elements. Text always goes in as text, never as HTML. */

type Name =
  | `${"aria" | "data"}-${string}`
  | ("class" | "style" | "role" | "title" | "hidden" | "src" | "alt" | "type" | "min" | "max" | "tabindex")
  | ("x" | "y" | "width" | "height" | "d");
type Listeners = { [Type in keyof HTMLElementEventMap as `on${Type}`]?: (event: HTMLElementEventMap[Type]) => void };
export type Attributes = { [Key in Name]?: string | number | boolean } & Listeners;
export type Child = Node | string;

function fill<Made extends Element>(node: Made, attributes: Attributes, children: Child[]): Made {
  for (const [name, value] of Object.entries<unknown>(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value as EventListener);
    else node.setAttribute(name, String(value));
  }
  node.append(...children);
  return node;
}

export const html = <Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] => fill(document.createElement(tag), attributes, children);

export const svg = (tag: keyof SVGElementTagNameMap, attributes: Attributes, ...children: Child[]): SVGElement =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** A message, with its `names` set as code. */
export const prose = (text: string): Child[] => text.split("`").map((part, i) => (i % 2 ? html("code", {}, part) : part));

export function whenThemeChanges(update: () => void): MutationObserver {
  const observer = new MutationObserver(update);
  observer.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  return observer;
}
