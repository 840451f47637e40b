// Elements and numbers. The page's scripts are joined into one, in the order dom, charts, responses, page.

/** An element, from "tag.class.class". Strings become text nodes, so they are never read as markup. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

function section(id, title, ...children) {
  return Object.assign(el("section", el("h2", title), ...children), { id });
}

function table(className, heads, rows) {
  const head = el("thead", el("tr", heads.map((cell) => el("th", cell))));
  const body = el("tbody", rows.map((row) => el("tr", row.map((cell) => el("td", cell)))));
  return el(".scroller", el(`table.${className}`, head, body));
}

/** A row of buttons, and under it what `draw` makes of the chosen item. */
function tabs(items, label, draw, chosen = 0) {
  const body = el("div");
  const choose = (index) => {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    body.replaceChildren(draw(items[index]));
  };
  const buttons = items.map((item, index) => Object.assign(el("button", label(item)), { onclick: () => choose(index) }));
  choose(chosen);
  return el("div", items.length > 1 && el(".tabs", buttons), body);
}

/** A closed part of the page, which is filled when it is first opened. */
function folded(id, title, fill) {
  const details = Object.assign(el("details.part", el("summary", title)), { id });
  details.addEventListener("toggle", () => details.append(fill()), { once: true });
  return details;
}

function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return size >= 10 ** digits ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(digits)));
}

function percent(share) {
  return share == null ? "–" : `${number(100 * share)}%`;
}

function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

const NUM_COLORS = 8;

function color(index) {
  return `var(--series-${index % NUM_COLORS})`;
}

function swatch(index) {
  const element = el("span.swatch");
  element.style.background = color(index);
  return element;
}

/** The reader's choices live in the address, so that they outlast a reload. */
const choices = {
  get: (name) => new URLSearchParams(location.hash.slice(1)).get(name),
  set(name, value) {
    const all = new URLSearchParams(location.hash.slice(1));
    all.set(name, value);
    history.replaceState(null, "", `#${all}`);
  },
};
