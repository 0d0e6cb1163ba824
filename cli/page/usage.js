// A month's usage: a chart by day, and who had the most.

import { bar, choice, command, empty, h, hours, more, redraw, seldom, table } from "./dom.js";

/** @import { Child } from "./dom.js" */

/** As many as the records are kept for, by default. */
const MONTHS = 14;

/** @type {() => View} */
export function usage() {
  const [month, tenant] = [choice("Month"), choice("Tenant", "All")];
  const body = h("div");
  /** @type {(question: Record<string, string>) => Promise<Usage | Problem>} */
  const read = seldom();
  /** Also those that have no claim now, or are gone.
   * @type {Set<string>} */
  const billed = new Set();
  return {
    element: h(
      "section",
      {},
      h("h2", {}, "Usage"),
      h("div", { class: "filters" }, month.element, tenant.element),
      body,
    ),
    async update(session) {
      const now = new Date(session.now);
      const months = Array.from({ length: MONTHS }, (_, back) =>
        new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - back)).toISOString().slice(0, 7),
      );
      month.offer(months, months[0]);
      tenant.element.hidden = !session.isAdmin;
      const scope = { month: month.value(), namespace: session.isAdmin ? tenant.value() : session.namespace };
      const answer = await read({ view: "usage", ...scope });
      for (const name of "problem" in answer ? [] : answer.tenants) billed.add(name);
      tenant.offer([...session.tenants, ...billed].sort());
      redraw(body, [answer, scope], () =>
        "problem" in answer
          ? [empty("Usage cannot be read", h("p", {}, answer.problem))]
          : draw(session, scope, answer),
      );
    },
  };
}

/** @type {(session: Session, scope: { month: string, namespace: string }, usage: Usage) => Child[]} */
function draw(session, scope, { month, warnings, days, top }) {
  const warned = warnings.map((warning) => h("p", { class: "cause" }, `${warning}.`));
  if (days.length === 0) {
    const advice = h(
      "p",
      {},
      "Usage begins when a claim holds units. Choose another month, or ",
      h("a", { href: "#claims" }, "order one"),
      ".",
    );
    return [...warned, empty(`Nothing was held in ${month}`, advice)];
  }
  /** @type {(key: "heldSeconds" | "inUseSeconds") => number} */
  const sum = (key) => days.reduce((all, day) => all + day[key], 0);
  const [held, used] = [sum("heldSeconds"), sum("inUseSeconds")];
  const titles = ["Held#", "In use#", "Lent#", "Borrowed#"];
  /** @type {(row: UsageRow) => string[]} */
  const figures = (row) => [row.heldSeconds, row.inUseSeconds, row.lentSeconds, row.borrowedSeconds].map(hours);
  const csv = `data?${new URLSearchParams({ view: "csv", ...scope })}`;
  const place = scope.namespace ? `-n ${scope.namespace}` : "-A";
  return [
    ...warned,
    h(
      "ul",
      { class: "legend" },
      h("li", {}, h("span", { class: "units held" }), `Held: ${hours(held)} unit-hours`),
      h(
        "li",
        {},
        h("span", { class: "units inUse" }),
        `In use: ${hours(used)}, or ${Math.round((100 * used) / held)}%`,
      ),
    ),
    chart(month, days),
    h("p", {}, h("a", { href: csv, download: "", class: "button", "data-key": "csv" }, "Download CSV")),
    h(
      "details",
      {},
      h("summary", { "data-key": "days" }, "The chart as a table"),
      table(
        ["UTC day", ...titles],
        days.map((row) => [row.day, ...figures(row)]),
      ),
    ),
    h("h3", {}, "Unit-hours, the most first"),
    table(
      [scope.namespace ? "Claim" : "Tenant", "Class", ...titles],
      top.rows.map((row) => [row.claim ?? row.namespace, row.class, ...figures(row)]),
    ),
    more(top.rows.length, top.count, "The CSV has all."),
    command(session, "In a terminal", `usage --month ${month} ${place}`),
  ];
}

/** @type {(month: string, days: UsageRow[]) => HTMLElement} */
function chart(month, days) {
  const first = new Date(`${month}-01`);
  const length = new Date(Date.UTC(first.getUTCFullYear(), first.getUTCMonth() + 1, 0)).getUTCDate();
  const most = Math.max(...days.map((day) => day.heldSeconds));
  const columns = Array.from({ length }, (_, index) => {
    const day = `${month}-${String(index + 1).padStart(2, "0")}`;
    const { heldSeconds = 0, inUseSeconds = 0 } = days.find((row) => row.day === day) ?? {};
    const title = `${day}: ${hours(heldSeconds)} held, ${hours(inUseSeconds)} in use`;
    const bars = heldSeconds > 0 ? [bar("held", heldSeconds / most), bar("inUse", inUseSeconds / most)] : [];
    return h("div", { title }, ...bars, h("span", { class: "day" }, index + 1));
  });
  const label = `Unit-hours held and in use on each day of ${month}. The table below has the figures.`;
  const axis = [most, most / 2, 0].map((seconds) => h("span", {}, hours(seconds)));
  return h(
    "div",
    { class: "chart", role: "img", "aria-label": label },
    h("div", { class: "axis" }, ...axis),
    h("div", { class: "days" }, ...columns),
  );
}
