// Who waits for each class, in the order in which they are served.

import { ask, command, counted, empty, h, more, redraw, timer } from "./dom.js";

/** @type {() => View} */
export function queue() {
  const list = h("div");
  return {
    element: h("section", {}, h("h2", {}, "Queue"), list),
    async update(session) {
      /** @type {Waiter[][]} */
      const classes = await ask({ view: "queue" });
      const nobody = session.isAdmin ? "Nobody waits" : "None of your claims is in a queue";
      const advice = h(
        "p",
        {},
        "An order that does not fit shows here. ",
        h("a", { href: "#claims" }, "See what is free"),
        ".",
      );
      redraw(list, classes, () =>
        classes.length > 0 ? classes.map((it) => ofClass(session, it)) : [empty(nobody, advice)],
      );
    },
  };
}

/** @type {(session: Session, waiters: Waiter[]) => HTMLElement} */
function ofClass(session, waiters) {
  const { class: name = "", queueLength = 0 } = waiters[0] ?? {};
  return h(
    "div",
    {},
    h("h3", {}, name, h("span", { class: "faint" }, ` ${counted(queueLength, "order")} in all`)),
    h("ol", { class: "queue" }, ...waiters.map((it) => entry(session, it))),
    session.isAdmin && more(waiters.length, queueLength, "The command shows all."),
    command(session, "In a terminal", `queue ${name}${session.isAdmin ? "" : ` -n ${session.namespace}`}`),
  );
}

/** @type {(session: Session, waiter: Waiter) => HTMLElement} */
function entry(session, { place, namespace, claim, units, priority, lost, since, reason, message }) {
  const rank = lost ? "Lost, and so first" : `Priority ${priority}`;
  const facts = [counted(units, "unit"), rank, since && h("span", {}, "Waiting for ", timer(since))];
  return h(
    "li",
    { value: String(place) },
    h("h4", {}, h("span", {}, session.isAdmin && h("span", { class: "faint" }, `${namespace}/`), claim)),
    h("ul", { class: "facts" }, ...facts.map((fact) => fact && h("li", {}, fact))),
    reason && h("p", {}, h("strong", {}, reason), `: ${message}`),
  );
}
