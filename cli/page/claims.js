// Claims and claim sets, with what `kubectl gpu why` says of each.

import { ask, choice, command, empty, h, more, number, redraw, span, table, timer } from "./dom.js";

/** @import { Child } from "./dom.js" */

/** @type {Record<Claim["phase"], [word: string, look: UnitState]>} */
const PHASES = {
  Pending: ["Waiting", "earmarked"],
  Bound: ["Idle", "idle"],
  Attached: ["In use", "inUse"],
  Lost: ["Lost", "lost"],
  Released: ["Released", "closed"],
};

/** @type {() => View} */
export function claims() {
  const tenant = choice("Tenant", "All");
  const search = h("input", { type: "search", name: "search" });
  const list = h("div");
  const filters = h("div", { class: "filters" }, tenant.element, h("label", {}, "Name", search));
  return {
    element: h("section", {}, h("h2", {}, "Claims"), filters, list),
    async update(session) {
      tenant.element.hidden = !session.isAdmin;
      tenant.offer(session.tenants, session.tenants.includes(session.namespace) ? session.namespace : "");
      const question = { view: "claims", namespace: tenant.value(), search: search.value.trim().toLowerCase() };
      /** @type {Claims} */
      const all = await ask(question);
      const advice = "Those that wait come first. Type a name to find another.";
      redraw(list, [all, question], () => [
        all.claimCount + all.setCount === 0 &&
          (question.search
            ? empty("No claim has that name", h("p", {}, "Type less of it."))
            : empty("No claims yet", h("p", {}, "A claim keeps GPUs yours while your VM or pod is stopped."))),
        all.setCount > 0 && h("h3", {}, "Claim sets"),
        ...all.sets.map((set) => setCard(session, set)),
        more(all.sets.length, all.setCount, advice),
        all.setCount > 0 && all.claimCount > 0 && h("h3", {}, "Claims"),
        ...all.claims.map((claim) => claimCard(session, claim)),
        more(all.claims.length, all.claimCount, advice),
        ...offers(session, question.namespace || session.namespace, all.classes),
      ]);
    },
  };
}

/** @type {(session: Session, namespace: string, classes: Claims["classes"]) => Child[]} */
function offers(session, namespace, classes) {
  const best = classes.toSorted((a, b) => (b.free ?? 0) - (a.free ?? 0))[0];
  if (!best) return [noClasses(session)];
  const rows = classes.map((it) => [it.name, it.free ?? "-", it.maxFreePerNode ?? "-"]);
  return [
    h("h3", {}, "On offer"),
    table(["Class", "Free#", "Most on one node#"], rows),
    command(session, "Order one unit", `claim my-claim --class ${best.name} --count 1 -n ${namespace}`),
  ];
}

/** @type {(session: Session) => HTMLElement} */
export function noClasses(session) {
  const advice = session.isAdmin
    ? command(session, "Propose classes", "discover")
    : h("p", {}, "Ask an administrator to create a GPUClass.");
  return empty("No GPUs are on offer", advice);
}

/** @type {(session: Session, claim: Claim) => HTMLElement} */
export function claimCard(session, claim) {
  const { name, phase, idleSince, idleSeconds } = claim;
  const [word, look] = PHASES[phase];
  const isIdle = phase === "Bound";
  const facts = [
    isIdle && idleSince && h("span", {}, "Idle for ", timer(idleSince)),
    idleSeconds !== null && claim.isOwn && `Released after ${span(idleSeconds)} idle`,
    claim.lent !== null && `Lends ${claim.lent}`,
    claim.borrowed > 0 && `Borrows ${claim.borrowed}`,
    claim.set && `Member of ${claim.set}`,
    !claim.set && !claim.isOwn && `Made for ${claim.usedBy}`,
    claim.isReleasing && "Being released",
  ];
  /** @type {[string, string][]} */
  const actions = [
    ["Use it in a VM", `attach ${name} vm/my-vm`],
    ["Grow by one", `resize ${name} --count ${claim.count + 1}`],
  ];
  if (idleSeconds !== null)
    actions.push(["Allow it to be idle longer", `extend ${name} --idle ${span(2 * idleSeconds)}`]);
  const badge = h("span", { class: "badge" }, h("span", { class: `units ${look}` }), word);
  return card(session, claim, name, badge, facts, actions);
}

/** @type {(session: Session, set: ClaimSet) => HTMLElement} */
function setCard(session, set) {
  const operand = `set/${set.name}`;
  const badge = h("span", { class: "badge" }, set.why?.waits ? "Set, waiting" : "Set");
  return card(session, set, operand, badge, [], [["Add a member", `resize ${operand} --replicas ${set.replicas + 1}`]]);
}

/** @type {(session: Session, order: Order, operand: string, badge: Node, facts: Child[], actions: [string, string][]) => HTMLElement} */
function card(session, order, operand, badge, facts, actions) {
  const { namespace, name, expiresAt, why } = order;
  const isAhead = expiresAt !== null && Date.parse(expiresAt) > Date.parse(session.now);
  const expiry = expiresAt && h("span", {}, isAhead ? "Expires in " : "Expired ", timer(expiresAt), !isAhead && " ago");
  const changes = [...actions];
  if (expiresAt) changes.push(["Extend by a week", `extend ${operand} --by 7d`]);
  changes.push(["Give it back", `release ${operand}`]);
  const commands = [["Explain", `why ${operand}`], ...(order.isOwn ? changes : [])];
  return h(
    "article",
    { "data-name": `${namespace}/${operand}` },
    h("h4", {}, h("span", {}, session.isAdmin && h("span", { class: "faint" }, `${namespace}/`), name), badge),
    why && h("p", {}, `It ${why.state}.`),
    h("ul", { class: "facts" }, ...[...facts, expiry].map((fact) => fact && h("li", {}, fact))),
    ...(why ? explanation(why) : []),
    h(
      "details",
      {},
      h("summary", { "data-key": `${namespace}/${operand}` }, "Commands"),
      ...commands.map(([purpose = "", words]) => command(session, purpose, `${words} -n ${namespace}`)),
    ),
  );
}

/** @type {(why: Why) => Child[]} */
function explanation({ waits, causes, notes, asked, budgets, nodes }) {
  /** @type {(titles: string[], rows: Child[][]) => Child} */
  const filled = (titles, rows) => rows.length > 0 && table(titles, rows);
  /** @type {(it: Why["asked"][number]) => string} */
  const place = (it) => (it.place === null ? "-" : `${it.place} of ${it.queueLength}`);
  /** @type {(it: Why["nodes"][number]) => string} */
  const names = (it) =>
    it.names.join(", ") + (it.count > it.names.length ? ` +${number(it.count - it.names.length)}` : "");
  return [
    ...causes.map(({ reason, message, since }) =>
      h("p", { class: "cause" }, h("strong", {}, reason), since && ", for ", since && timer(since), `: ${message}`),
    ),
    waits && causes.length === 0 && h("p", { class: "cause" }, "The controller has given no reason yet."),
    ...notes.map((note) => h("p", { class: "faint" }, `${note}.`)),
    filled(
      ["Class", "Asked#", "Held#", "Free#", "Most on one node#", "In queue#"],
      asked.map((it) => [it.class, it.units, it.held, it.free ?? "-", it.maxFreePerNode ?? "-", place(it)]),
    ),
    filled(
      ["Budget", "Of", "Limit#", "Used#", "Asked#", "Verdict"],
      budgets.map((it) => [it.budget, it.key, it.limit, it.used, it.asked, it.over ? `${it.over} over` : "fits"]),
    ),
    filled(
      ["Nodes#", "Verdict", "Names"],
      nodes.map((it) => [it.count, it.verdict, names(it)]),
    ),
  ];
}
