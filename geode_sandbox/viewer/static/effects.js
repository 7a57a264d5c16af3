// What a session had done by a chosen receipt: its diff, its screen and the hosts that it reached.

import { clearDiff, showDiff } from "./diff.js";
import { imageAddress } from "./entries.js";
import { byId, count, el, pill } from "./parts.js";

const TABS = ["changes", "screen", "hosts"];
const HOSTS_SHOWN = 1000;
const FRAME_MS = 300;

let shownScreen = null;

export class Effects {
  #session;
  #receipts = [];
  #chosen = null;
  #tab = null;
  #isActive = false;

  constructor(session) {
    this.#session = session;
    clearDiff();
    shownScreen = null;
    byId("screen").replaceChildren();
    byId("alone").checked = false;
    byId("alone").onchange = () => this.#draw();
    for (const tab of TABS) byId(`tab-${tab}`).onclick = () => this.#open(tab);
  }

  update(entries, isActive) {
    this.#receipts = entries.filter((entry) => entry.receipt).sort((a, b) => a.receipt - b.receipt);
    this.#isActive = isActive;
    this.#draw();
  }

  /** With null it follows the latest receipt. `reveals` opens the tab that suits the receipt. */
  choose(receipt, reveals) {
    this.#chosen = receipt;
    const call = this.#receipts[receipt - 1];
    if (reveals && call) this.#tab = call.images && !call.has_diff ? "screen" : "changes";
    this.#draw();
  }

  #open(tab) {
    this.#tab = tab;
    this.#draw();
  }

  #draw() {
    const last = this.#receipts.length;
    const until = Math.min(this.#chosen ?? last, last);
    const since = byId("alone").checked ? Math.max(0, until - 1) : 0;
    const past = this.#receipts.slice(0, until);
    const hasScreen = this.#receipts.some((call) => call.images);
    const tab = this.#tab ?? (hasScreen ? "screen" : "changes");
    Object.assign(byId("receipt"), { max: last, value: until, disabled: !last });
    byId("receipt-name").textContent = until
      ? `Receipt ${count(until)} of ${count(last)}`
      : "At the start";
    byId("tab-screen").hidden = !hasScreen;
    for (const name of TABS) {
      byId(name).hidden = name !== tab;
      byId(`tab-${name}`).ariaPressed = String(name === tab);
    }
    const calls = past.slice(since);
    const hosts = hostsOf(calls);
    byId("tab-hosts").textContent = `Hosts ${count(hosts.length)}`;
    if (tab === "hosts") byId("hosts").replaceChildren(hostTable(hosts));
    if (tab === "screen") this.#showScreen(past.findLast((call) => call.images));
    // A receipt that changed no tracked file leaves the diff as it was, so nothing is asked again.
    const changing = calls.findLast((call) => call.has_diff)?.receipt;
    showDiff(this.#session, changing ? since : 0, changing ?? 0);
  }

  async #showScreen(call) {
    const isLive = this.#isActive && this.#chosen === null;
    const key = `${this.#session} ${call?.receipt} ${isLive}`;
    if (key === shownScreen) return;
    shownScreen = key;
    if (!call) return byId("screen").replaceChildren(el("p.empty", "There was no screenshot yet."));
    const src = imageAddress(this.#session, call.receipt, call.images - 1);
    const image = el("img", { src, alt: `The screen at receipt ${call.receipt}` });
    await image.decode().catch(() => {}); // The old picture stays until the new one can be drawn.
    if (key !== shownScreen) return;
    byId("screen").replaceChildren(
      el(
        "figure",
        el("a", { href: src, target: "_blank" }, image),
        el(
          "figcaption.row.soft",
          isLive && pill("live", "live"),
          `Receipt ${call.receipt}: ${call.gist}`,
        ),
      ),
    );
    if (isLive) this.#follow(key, image);
  }

  /** Between receipts, the session's desktop is asked for what it shows now. */
  async #follow(key, image) {
    while (key === shownScreen) {
      await new Promise((resolve) => setTimeout(resolve, FRAME_MS));
      if (document.hidden || byId("screen").hidden) continue;
      const src = `api/sessions/${this.#session}/screen?at=${Date.now()}`;
      const next = el("img", { src, alt: "The screen now" });
      try {
        await next.decode();
      } catch {
        return;
      }
      image.replaceWith(next);
      image = next;
    }
  }
}

function hostsOf(calls) {
  const hosts = new Map();
  for (const host of calls.flatMap((call) => call.hosts)) {
    const key = `${host.allowed} ${host.name}`;
    hosts.set(key, { ...host, count: host.count + (hosts.get(key)?.count ?? 0) });
  }
  return [...hosts.values()];
}

function hostTable(hosts) {
  if (!hosts.length) return el("p.empty", "No host was contacted.");
  const rows = hosts
    .slice(0, HOSTS_SHOWN)
    .map((host) =>
      el(
        "tr",
        el("td.mono", host.name),
        el(
          "td",
          pill(host.allowed ? "allowed" : "blocked"),
          host.why !== host.name && el("p.soft", host.why),
        ),
        el("td.number", count(host.count)),
      ),
    );
  const heading = el("tr", el("th", "Host"), el("th", "Decision"), el("th.number", "Connections"));
  const more = hosts.length - rows.length;
  return el(
    "div.card",
    el("table", el("thead", heading), el("tbody", rows)),
    more && el("p.empty", `${count(more)} more are on their calls.`),
  );
}
