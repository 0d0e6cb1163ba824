// What all views are built from. Strings only ever become text nodes, so nothing from the cluster is markup.

/** @typedef {Node | string | number | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...present(children));
  return element;
}

/** @type {(children: Child[]) => (Node | string)[]} */
function present(children) {
  return children.flatMap((it) => (typeof it === "number" ? [number(it)] : it ? [it] : []));
}

/** @type {(value: number) => string} */
export const number = (value) => value.toLocaleString("en");

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(seconds: number) => string} */
export function hours(seconds) {
  const digits = seconds === 0 || seconds >= 360_000 ? 0 : seconds >= 3600 ? 1 : 2;
  if (seconds > 0 && seconds < 18) return "<0.01";
  return (seconds / 3600).toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

/** In the largest unit of which there are at least two, as the plugin's tables have it.
 * @type {(seconds: number) => string} */
export function span(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.floor(seconds))}s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)}m`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)}h` : `${Math.floor(seconds / 86_400)}d`;
}

/** The time since or until then, which `tick` keeps up to date.
 * @type {(time: string) => HTMLElement} */
export const timer = (time) => h("time", { datetime: time, title: time });

/** @type {(now: string) => void} */
export function tick(now) {
  for (const time of document.querySelectorAll("time")) {
    time.textContent = span(Math.abs(Date.parse(now) - Date.parse(time.dateTime)) / 1000);
  }
}

/** The plugin has answered, and says why it has nothing current to show. */
export class LostCluster extends Error {}

/**
 * @template Answer
 * @param {Record<string, string>} question
 * @returns {Promise<Answer>}
 */
export async function ask(question) {
  const response = await fetch(`data?${new URLSearchParams(question)}`, { signal: AbortSignal.timeout(30_000) });
  if (response.status === 502) throw new LostCluster(await response.text());
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** For answers that take the cluster some work, and change slowly.
 * @type {<Answer>() => (question: Record<string, string>) => Promise<Answer>} */
export function seldom() {
  const keptMilliseconds = 10_000;
  let last = { question: "", until: 0, answer: /** @type {never} */ (undefined) };
  return async (question) => {
    const text = JSON.stringify(question);
    if (last.question !== text || last.until < Date.now()) {
      last = { question: text, answer: await ask(question), until: Date.now() + keptMilliseconds };
    }
    return last.answer;
  };
}

/** @type {WeakMap<Element, string>} */
const drawnFrom = new WeakMap();

/**
 * Draws anew if `data` has changed. Elements with the same `data-key` keep the focus, and stay open.
 * @param {HTMLElement} parent
 * @param {unknown} data
 * @param {() => Child[]} draw
 */
export function redraw(parent, data, draw) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(parent) === text) return;
  drawnFrom.set(parent, text);
  /** @type {(element: Element | null) => string | null | undefined} */
  const keyOf = (element) => element?.getAttribute("data-key");
  const focused = parent.contains(document.activeElement) && keyOf(document.activeElement);
  const open = new Set([...parent.querySelectorAll("details[open] > summary")].map(keyOf));
  parent.replaceChildren(...present(draw()));
  for (const element of parent.querySelectorAll("[data-key]")) {
    if (open.has(keyOf(element))) element.parentElement?.setAttribute("open", "");
    if (keyOf(element) === focused && element instanceof HTMLElement) element.focus({ preventScroll: true });
  }
}

/** A title that ends in `#` is of a column of numbers.
 * @type {(titles: string[], rows: Child[][]) => HTMLElement} */
export function table(titles, rows) {
  /** @type {(column: number) => Record<string, string>} */
  const kind = (column) => ({ class: titles[column]?.endsWith("#") ? "number" : "text" });
  const head = titles.map((title, column) => h("th", { scope: "col", ...kind(column) }, title.replace("#", "")));
  const body = rows.map((cells) => h("tr", {}, ...cells.map((cell, column) => h("td", kind(column), cell))));
  return h("div", { class: "scrolls" }, h("table", {}, h("thead", {}, h("tr", {}, ...head)), h("tbody", {}, ...body)));
}

/** @type {(kind: string, share: number) => HTMLElement} */
export function bar(kind, share) {
  const element = h("span", { class: `bar ${kind}` });
  element.style.setProperty("--share", `${100 * Math.min(1, share || 0)}%`);
  return element;
}

/** The page changes nothing itself. `words` follow `kubectl gpu`, and hold no name but those of objects.
 * @type {(session: Session, purpose: string, words: string) => HTMLElement} */
export function command(session, purpose, words) {
  const code = h("code", {}, `kubectl gpu ${words}${session.flags}`);
  const button = h("button", { type: "button", "data-key": words, "aria-label": `Copy: ${purpose}` }, "Copy");
  button.addEventListener("click", async () => {
    getSelection()?.selectAllChildren(code);
    const said = await navigator.clipboard.writeText(code.textContent).then(
      () => "Copied",
      () => "Selected",
    );
    button.textContent = said;
    document.getElementById("said")?.replaceChildren(`${said}: ${code.textContent}`);
  });
  button.addEventListener("blur", () => button.replaceChildren("Copy"));
  return h("div", { class: "command" }, h("span", { class: "faint" }, purpose), code, button);
}

/** @type {(title: string, ...advice: Child[]) => HTMLElement} */
export const empty = (title, ...advice) => h("div", { class: "empty" }, h("h3", {}, title), ...advice);

/** @type {(shown: number, count: number, advice: string) => Child} */
export const more = (shown, count, advice) =>
  count > shown && h("p", { class: "faint" }, `These are the first ${shown} of ${number(count)}. ${advice}`);

/** A labelled list to choose from. With `all`, its first entry has the empty value.
 * @type {(label: string, all?: string) => { element: HTMLElement, value: () => string, offer: (values: string[], first?: string) => void }} */
export function choice(label, all) {
  const select = h("select", { name: label.toLowerCase() });
  return {
    element: h("label", {}, label, select),
    value: () => select.value,
    offer(values, first = "") {
      const chosen = select.options.length > 0 ? select.value : first;
      const offered = [...new Set([...values, chosen])].filter(Boolean);
      redraw(select, offered, () => [all && new Option(all, ""), ...offered.map((it) => new Option(it, it))]);
      select.value = chosen;
    },
  };
}
