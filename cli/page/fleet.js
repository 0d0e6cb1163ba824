// Every node's units as a map, and the tenants who leave the most idle.

import { claimCard, noClasses } from "./claims.js";
import { ask, bar, choice, command, counted, empty, h, hours, more, number, redraw, seldom, table } from "./dom.js";

/** @import { Child } from "./dom.js" */

/** @type {Record<UnitState, string>} */
const STATES = {
  inUse: "in use",
  idle: "idle",
  lent: "lent",
  free: "free",
  earmarked: "earmarked",
  lost: "Lost",
  closed: "closed",
};
/** With more nodes in a class, each is drawn small and without its name. */
const MOST_NAMED_NODES = 120;
/** A node with more units is drawn to scale. */
const MOST_CELLS = 16;
const IDLE_ROWS = 10;

/** @type {() => View} */
export function fleet() {
  const [kind, tenant] = [choice("Class", "All"), choice("Tenant", "All")];
  const search = h("input", { type: "search", name: "node" });
  const filters = h("div", { class: "filters" }, kind.element, tenant.element, h("label", {}, "Node", search));
  const [maps, nothing, idle] = [h("div"), h("div"), h("aside")];
  const details = nodeDetails();
  /** @type {Map<string, ReturnType<typeof classMap>>} */
  const byClass = new Map();
  /** @type {(question: Record<string, string>) => Promise<Ranking | Problem>} */
  const readIdle = seldom();
  return {
    element: h(
      "section",
      {},
      h("h2", {}, "Fleet"),
      filters,
      h("div", { class: "fleet" }, h("div", {}, maps, nothing), idle),
      details.element,
    ),
    async update(session) {
      await details.update(session);
      /** @type {FleetClass[]} */
      const all = await ask({ view: "fleet" });
      kind.offer(all.map((it) => it.class));
      tenant.offer(session.tenants);
      const prefix = tenant.value() && `${tenant.value()}/`;
      /** @type {(node: FleetNode) => boolean} */
      const isWanted = (node) =>
        node.name.includes(search.value.trim().toLowerCase()) &&
        (!prefix || node.stretches.some(([, , claim]) => claim?.startsWith(prefix)));
      const chosen = all.filter((it) => ["", it.class].includes(kind.value()));
      const shown = chosen
        .map((it) => ({ ...it, nodes: it.nodes.filter(isWanted) }))
        .filter((it) => it.nodes.length > 0);
      arrange(
        maps,
        shown.map((it) => {
          const map = byClass.get(it.class) ?? classMap(details.open);
          byClass.set(it.class, map);
          map.draw(it, prefix);
          return map.element;
        }),
      );
      const hasNodes = all.some((it) => it.nodes.length > 0);
      redraw(nothing, [all.length, hasNodes, shown.length], () => {
        if (all.length === 0) return [noClasses(session)];
        if (!hasNodes) return [empty("No node serves a class", command(session, "Find out why", "doctor"))];
        return [shown.length === 0 && empty("No node matches", h("p", {}, "Widen the filters."))];
      });
      const ranking = await readIdle({ view: "idle", class: kind.value(), namespace: tenant.value() });
      redraw(idle, ranking, () => [h("h3", {}, "Idle unit-hours this month"), ...idleTenants(ranking)]);
    },
  };
}

/** Moves only what must move, since an element that is moved loses the focus.
 * @type {(parent: Element, children: Element[]) => void} */
function arrange(parent, children) {
  const wanted = new Set(children);
  for (const old of [...parent.children]) if (!wanted.has(old)) old.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** @type {(open: (tile: HTMLButtonElement, claim?: string) => void) => { element: HTMLElement, draw: (data: FleetClass, prefix: string) => void }} */
function classMap(open) {
  const head = h("div");
  const grid = h("div", { class: "map", role: "toolbar" });
  /** @type {Map<string, HTMLButtonElement>} */
  let tiles = new Map();
  grid.addEventListener("click", ({ target }) => {
    const tile = target instanceof HTMLElement && target.closest("button");
    if (tile) open(tile, target.dataset.claim);
  });
  grid.addEventListener("keydown", (event) => moveFocus(grid, event));
  return {
    element: h("div", {}, head, grid),
    draw({ class: name, nodes, waiting }, prefix) {
      /** @type {Record<string, number>} */
      const sums = {};
      for (const [state, units, claim] of nodes.flatMap((node) => node.stretches)) {
        if (!prefix || claim?.startsWith(prefix)) sums[state] = (sums[state] ?? 0) + units;
      }
      const legend = Object.entries(STATES).filter(([state]) => state !== "closed" || sums[state]);
      redraw(head, [nodes.length, waiting, sums], () => [
        h(
          "h3",
          {},
          name,
          h("span", { class: "faint" }, ` ${counted(nodes.length, "node")}, ${counted(waiting, "unit")} Pending`),
        ),
        h(
          "ul",
          { class: "legend" },
          ...legend.map(([state, word]) =>
            h("li", {}, h("span", { class: `units ${state}` }), `${number(sums[state] ?? 0)} ${word}`),
          ),
        ),
      ]);
      grid.ariaLabel = `Nodes of ${name}. The arrow keys move, and Enter shows a node's claims.`;
      grid.classList.toggle("dense", nodes.length > MOST_NAMED_NODES);
      const widest = nodes.reduce((most, node) => Math.max(most, unitsOf(node)), 1);
      grid.style.setProperty("--cells", String(Math.min(MOST_CELLS, widest)));
      tiles = new Map(
        nodes.map((node) => {
          const tile = tiles.get(node.name) ?? h("button", { type: "button", value: node.name, tabindex: "-1" });
          redraw(tile, [node, prefix], () => drawNode(tile, node, prefix));
          return [node.name, tile];
        }),
      );
      arrange(grid, [...tiles.values()]);
      if (!grid.querySelector("[tabindex='0']")) grid.firstElementChild?.setAttribute("tabindex", "0");
    },
  };
}

/** @type {(node: FleetNode) => number} */
const unitsOf = (node) => node.stretches.reduce((sum, [, units]) => sum + units, 0);

/** @type {(tile: HTMLElement, node: FleetNode, prefix: string) => Child[]} */
function drawNode(tile, node, prefix) {
  const scale = Math.min(1, MOST_CELLS / unitsOf(node));
  const earmark = node.stretches.find(([state]) => state === "earmarked");
  const filled = node.stretches.filter(([, units]) => units > 0);
  const words = filled.map(([state, units, claim]) => {
    const whose = claim ?? (state === "inUse" ? "with no claim of this class" : "");
    return `${units} ${STATES[state]}${whose && ` (${whose})`}`;
  });
  const notes = [node.note, earmark && `earmarked for ${earmark[2]}`].filter(Boolean);
  tile.title = tile.ariaLabel = `${node.name}: ${[...words, ...notes].join(", ")}`;
  tile.classList.toggle("marked", notes.length > 0);
  const stretches = filled.map(([state, units, claim]) => {
    const isDimmed = prefix && !claim?.startsWith(prefix);
    const stretch = h("span", { class: `units ${state}${isDimmed ? " dimmed" : ""}` });
    if (claim) stretch.dataset.claim = claim;
    stretch.style.setProperty("--units", String(units * scale));
    return stretch;
  });
  return [
    h("span", { class: "name" }, node.name),
    h("span", { class: "row" }, ...stretches),
    notes.length > 0 && h("span", { class: "note faint" }, notes.join(", ")),
  ];
}

/** The map is one stop for the Tab key, however many nodes it has.
 * @type {(grid: HTMLElement, event: KeyboardEvent) => void} */
function moveFocus(grid, event) {
  const tiles = [...grid.querySelectorAll("button")];
  const from = tiles.findIndex((tile) => tile.contains(document.activeElement));
  const columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  /** @type {Record<string, number>} */
  const places = {
    ArrowLeft: from - 1,
    ArrowRight: from + 1,
    ArrowUp: from - columns,
    ArrowDown: from + columns,
    Home: 0,
    End: tiles.length - 1,
  };
  const to = tiles[places[event.key] ?? -1];
  if (!to) return;
  event.preventDefault();
  grid.querySelector("[tabindex='0']")?.setAttribute("tabindex", "-1");
  to.tabIndex = 0;
  to.focus();
}

/** @type {() => View & { open: (tile: HTMLButtonElement, claim?: string) => void }} */
function nodeDetails() {
  const [title, body] = [h("h3", { id: "node" }), h("div")];
  const close = h("button", { type: "button" }, "Close");
  const element = h("dialog", { "aria-labelledby": "node", closedby: "any" }, h("header", {}, title, close), body);
  close.addEventListener("click", () => element.close());
  let chosen = { tile: h("button"), claim: "" };
  return {
    element,
    open(tile, claim = "") {
      chosen = { tile, claim };
      title.textContent = tile.value;
      redraw(body, null, () => [h("p", { class: "faint" }, "Reading…")]);
      element.showModal();
      element.dispatchEvent(new Event("input", { bubbles: true }));
    },
    async update(session) {
      if (!element.open) return;
      const { tile, claim } = chosen;
      const node = tile.value;
      /** @type {Claims} */
      const { claims, claimCount } = await ask({ view: "claims", node });
      /** @type {(it: Claim) => number} */
      const isChosen = (it) => Number(`${it.namespace}/${it.name}` === claim);
      redraw(body, [claims, tile.title, claim], () => [
        h("p", { class: "faint" }, tile.title),
        ...claims.toSorted((a, b) => isChosen(b) - isChosen(a)).map((it) => claimCard(session, it)),
        more(claims.length, claimCount, "The command shows all."),
        command(session, "Before a drain", `drain-check ${node}`),
      ]);
    },
  };
}

/** @type {(ranking: Ranking | Problem) => Child[]} */
function idleTenants(ranking) {
  if ("problem" in ranking) return [h("p", { class: "faint" }, ranking.problem)];
  /** @type {(row: UsageRow) => number} */
  const idle = (row) => row.heldSeconds - row.inUseSeconds - row.lentSeconds;
  const rows = ranking.rows.slice(0, IDLE_ROWS);
  if (!rows[0]) return [h("p", { class: "faint" }, "No units have been idle.")];
  const most = idle(rows[0]);
  return [
    table(
      ["Tenant", "Idle#", "Compared"],
      rows.map((row) => [row.namespace, hours(idle(row)), bar("unused", idle(row) / most)]),
    ),
    more(rows.length, ranking.count, "Choose a tenant to see another."),
  ];
}
