// The tree of budgets, with use against limit.

import { ask, bar, empty, h, number, redraw } from "./dom.js";

/** @type {() => View} */
export function budgets() {
  const tree = h("div");
  return {
    element: h("section", {}, h("h2", {}, "Budgets"), tree),
    async update(session) {
      /** @type {{ budgets: Budget[] } & Partial<Problem>} */
      const answer = await ask({ view: "budgets" });
      const advice = session.isAdmin
        ? "Every namespace may order all that is free. To limit some, create a GPUBudget that selects them."
        : "You may order all that is free. An administrator can set a limit.";
      redraw(tree, answer, () => {
        if (answer.problem) return [empty("The budgets cannot be read", h("p", {}, answer.problem))];
        if (answer.budgets.length === 0) return [empty("No budget limits GPUs", h("p", {}, advice))];
        return [
          branches(
            Map.groupBy(answer.budgets, (it) => it.parent ?? ""),
            "",
          ),
        ];
      });
    },
  };
}

/** @type {(byParent: Map<string, Budget[]>, parent: string) => HTMLElement} */
function branches(byParent, parent) {
  const children = byParent.get(parent) ?? [];
  // A tenant can edit its copy, so a budget may be its own ancestor.
  byParent.delete(parent);
  /** @type {(budget: Budget) => HTMLElement} */
  const branch = (budget) =>
    h("li", {}, card(budget), budget.kind === "Tenant" && byParent.has(budget.name) && branches(byParent, budget.name));
  return h("ul", { class: "tree" }, ...children.map(branch));
}

/** @type {(budget: Budget) => HTMLElement} */
function card({ kind, name, limits, fault }) {
  const rows = Object.entries(limits).map(([key, { limit, used }]) => {
    const rest =
      used > limit ? `${number(used - limit)} over` : used === limit ? "full" : `${number(limit - used)} left`;
    const figures = h(
      "span",
      {},
      `${number(used)} of ${number(limit)}, `,
      used >= limit ? h("strong", {}, rest) : rest,
    );
    return h(
      "div",
      { class: "allowance" },
      h("span", {}, key),
      bar(used < limit ? "used" : "full", used / limit),
      figures,
    );
  });
  return h(
    "article",
    {},
    h("h4", {}, name, h("span", { class: "badge" }, kind)),
    fault && h("p", { class: "cause" }, `It ${fault}. Orders under it wait until that is corrected.`),
    ...rows,
  );
}
