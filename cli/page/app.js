// Chooses the view, keeps it up to date, and says when that fails.

import { budgets } from "./budgets.js";
import { claims } from "./claims.js";
import { ask, h, LostCluster, redraw, tick } from "./dom.js";
import { fleet } from "./fleet.js";
import { queue } from "./queue.js";
import { usage } from "./usage.js";

const PAUSE_MILLISECONDS = 2000;

/** @type {(id: string) => HTMLElement} */
const byId = (id) => document.getElementById(id) ?? h("div");

/** @type {Record<string, View>} */
const VIEWS = { Fleet: fleet(), Claims: claims(), Queue: queue(), Budgets: budgets(), Usage: usage() };

/** @type {Date | undefined} */
let updatedAt;

/** @type {() => Promise<void>} */
async function update() {
  /** @type {Session} */
  const session = await ask({ view: "session" });
  const titles = Object.keys(VIEWS).filter((title) => session.isAdmin || title !== "Fleet");
  const shown = titles.find((title) => location.hash === `#${title.toLowerCase()}`) ?? titles[0] ?? "";
  redraw(byId("views"), [titles, shown], () =>
    titles.map((title) => {
      const current = title === shown ? "page" : "false";
      return h("a", { href: `#${title.toLowerCase()}`, "data-key": title, "aria-current": current }, title);
    }),
  );
  byId("place").textContent = session.isAdmin ? session.server : `${session.namespace} at ${session.server}`;
  document.title = `${shown} · gpuclaim`;
  const view = VIEWS[shown];
  if (view && !view.element.isConnected) byId("view").replaceChildren(view.element);
  await view?.update(session);
  tick(session.now);
}

/** @type {(error?: unknown) => void} */
function tell(error) {
  const since = updatedAt ? ` This is how things stood at ${updatedAt.toLocaleTimeString()}.` : "";
  const text =
    error instanceof LostCluster
      ? `Lost the cluster: ${error.message}.${since} Trying again.`
      : `Lost the plugin.${since} Run kubectl gpu ui again, and open the address that it prints.`;
  byId("lost").hidden = !error;
  redraw(byId("lost"), error ? text : "", () => [Boolean(error) && text]);
  document.body.classList.toggle("stale", Boolean(error));
  if (!error) updatedAt = new Date();
}

let isAsked = false;
let wake = () => {};

/** @type {() => void} */
function hurry() {
  isAsked = true;
  wake();
}

for (const event of ["hashchange", "input", "visibilitychange"]) addEventListener(event, hurry);

// One update at a time, so that an old answer never replaces a newer one.
for (;;) {
  isAsked = false;
  if (!document.hidden) await update().then(() => tell(), tell);
  await new Promise((resolve) => {
    wake = () => resolve(undefined);
    setTimeout(wake, isAsked ? 0 : PAUSE_MILLISECONDS);
  });
}
