// What the plugin answers, as `src/commands/ui` writes it.

interface Session {
  isAdmin: boolean;
  server: string;
  namespace: string;
  /** For a command that is to reach the same cluster, each after a space. */
  flags: string;
  now: string;
  /** The namespaces that have claims. */
  tenants: string[];
}

interface View {
  element: HTMLElement;
  /** Asks the plugin, and draws what has changed. */
  update(session: Session): Promise<void>;
}

type UnitState = "inUse" | "lent" | "idle" | "earmarked" | "free" | "lost" | "closed";

interface FleetNode {
  name: string;
  note: string | null;
  stretches: [state: UnitState, units: number, claim: string | null][];
}

interface FleetClass {
  class: string;
  free: number;
  waiting: number;
  nodes: FleetNode[];
}

interface Why {
  state: string;
  waits: boolean;
  causes: { reason: string; message: string; since: string | null }[];
  notes: string[];
  asked: {
    class: string;
    units: number;
    held: number;
    free: number | null;
    maxFreePerNode: number | null;
    place: number | null;
    queueLength: number;
  }[];
  budgets: { budget: string; key: string; limit: number; used: number; asked: number; over: number }[];
  nodes: { verdict: string; count: number; names: string[] }[];
}

interface Order {
  namespace: string;
  name: string;
  /** False if gpuclaim made it for a workload or a set. */
  isOwn: boolean;
  expiresAt: string | null;
  why: Why | null;
}

interface Claim extends Order {
  count: number;
  phase: "Pending" | "Bound" | "Attached" | "Lost" | "Released";
  isReleasing: boolean;
  set: string | null;
  usedBy: string | null;
  lent: number | null;
  borrowed: number;
  idleSince: string | null;
  idleSeconds: number | null;
}

interface ClaimSet extends Order {
  replicas: number;
}

interface Claims {
  claims: Claim[];
  claimCount: number;
  sets: ClaimSet[];
  setCount: number;
  classes: { name: string; free: number | null; maxFreePerNode: number | null }[];
}

interface Waiter {
  class: string;
  place: number;
  queueLength: number;
  namespace: string;
  claim: string;
  reason: string | null;
  message: string | null;
  units: number;
  priority: number;
  lost: boolean;
  since: string | null;
}

interface Budget {
  kind: "Tenant" | "GPUBudget";
  name: string;
  parent?: string;
  limits: Record<string, { limit: number; used: number }>;
  fault?: string;
}

/** In place of an answer that the user's rights or the cluster's version do not allow. */
interface Problem {
  problem: string;
}

interface UsageRow {
  day?: string;
  namespace?: string;
  class?: string;
  claim?: string | null;
  heldSeconds: number;
  inUseSeconds: number;
  lentSeconds: number;
  borrowedSeconds: number;
}

/** The first rows of `count`. */
interface Ranking {
  rows: UsageRow[];
  count: number;
}

interface Usage {
  month: string;
  /** The namespaces that these figures are of. */
  tenants: string[];
  warnings: string[];
  days: UsageRow[];
  top: Ranking;
}
