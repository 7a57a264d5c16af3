// A session's timeline. It holds every entry, and draws only a window of them.

import { entryNode, unfinishedNode } from "./entries.js";
import { arrange, byId, count, el } from "./parts.js";

const WINDOW = 120;
const FILTERS = {
  all: () => true,
  changes: (entry) => entry.changed > 0,
  network: (entry) => entry.hosts?.length > 0,
  trouble: (entry) =>
    entry.kind === "call" && (entry.status !== "ok" || entry.hosts?.some((host) => !host.allowed)),
};

export class Timeline {
  entries = [];
  #session;
  #matching = [];
  #start = 0;
  #end = 0;
  #nodes = new Map();
  #unfinished = "";
  #chosen = null;

  constructor(session) {
    this.#session = session;
    byId("find-entry").value = "";
    byId("filter").value = "all";
    byId("find-entry").oninput = byId("filter").onchange = () => this.#showFrom(0);
    byId("earlier").onclick = () => this.#showEarlier();
    byId("later").onclick = () => this.#draw(this.#start, this.#end + WINDOW);
    byId("entries").replaceChildren();
    byId("unfinished").replaceChildren();
  }

  add(entries) {
    // A reply that only proposes calls has nothing to read.
    this.entries.push(...entries.filter((entry) => entry.kind !== "reply" || entry.text));
    this.entries.sort((a, b) => a.at - b.at);
  }

  /** A short session that is over is read from its start, and any other from its end. */
  open(unfinished, isActive) {
    this.#showFrom(Math.max(0, this.entries.length - WINDOW));
    this.#showUnfinished(unfinished, isActive);
    if (isActive || this.#start) this.#toBottom();
  }

  /** It follows new entries only for a reader who is at the end. */
  update(hasNews, unfinished, isActive) {
    const { scrollTop, scrollHeight, clientHeight } = byId("timeline");
    const hasLast = this.#end >= this.#matching.length;
    const follows = hasLast && scrollHeight - scrollTop - clientHeight < 40;
    if (hasNews) {
      this.#match();
      const total = this.#matching.length;
      if (follows) this.#draw(Math.max(this.#start, total - 2 * WINDOW), total);
      else this.#draw(this.#start, Math.max(this.#end, this.#start + 2 * WINDOW));
    }
    if ((this.#showUnfinished(unfinished, isActive) || hasNews) && follows) this.#toBottom();
  }

  /** Marks a receipt, and brings it into view. */
  choose(receipt) {
    this.#chosen = receipt;
    const index = this.#matching.findIndex((entry) => receipt && entry.receipt === receipt);
    if (index < 0 || (index >= this.#start && index < this.#end))
      this.#draw(this.#start, this.#end);
    else this.#draw(Math.max(0, index - WINDOW / 2), index + WINDOW / 2);
    this.#nodes.get(this.#matching[index])?.scrollIntoView({ block: "nearest" });
  }

  /** Moves the focus to the next call, or to the one before. */
  step(by) {
    const calls = () => [...byId("entries").querySelectorAll(".call")];
    const current = document.activeElement.closest("#entries .call");
    if (current && current === calls().at(by > 0 ? -1 : 0))
      byId(by > 0 ? "later" : "earlier").click();
    const { top } = byId("timeline").getBoundingClientRect();
    const next = current
      ? calls()[calls().indexOf(current) + by]
      : calls().find((card) => card.getBoundingClientRect().top >= top);
    next?.querySelector("summary").focus({ preventScroll: true });
    next?.scrollIntoView({ block: "nearest" });
  }

  #match() {
    const words = byId("find-entry").value.toLowerCase().split(" ").filter(Boolean);
    const passes = FILTERS[byId("filter").value];
    this.#matching = this.entries.filter(
      (entry) =>
        passes(entry) && words.every((word) => (entry.words ??= wordsOf(entry)).includes(word)),
    );
  }

  #showFrom(start) {
    this.#match();
    this.#draw(start, start + WINDOW);
    byId("timeline").scrollTop = 0;
  }

  #showEarlier() {
    const height = byId("entries").offsetHeight;
    const { scrollTop } = byId("timeline");
    this.#draw(Math.max(0, this.#start - WINDOW), this.#end);
    byId("timeline").scrollTop = scrollTop + byId("entries").offsetHeight - height;
  }

  #draw(start, end) {
    const total = this.#matching.length;
    [this.#start, this.#end] = [start, Math.min(end, total)];
    const shown = this.#matching.slice(start, end);
    this.#nodes = new Map(shown.map((e) => [e, this.#nodes.get(e) ?? entryNode(this.#session, e)]));
    for (const [entry, node] of this.#nodes) {
      node.classList.toggle("chosen", entry.receipt === this.#chosen);
    }
    const none = el(
      "p.empty",
      this.entries.length ? "Nothing matches." : "Nothing has happened yet.",
    );
    arrange(byId("entries"), total ? [...this.#nodes.values()] : [none]);
    Object.assign(byId("earlier"), { hidden: !start, textContent: `${count(start)} earlier` });
    Object.assign(byId("later"), {
      hidden: end >= total,
      textContent: `${count(total - end)} later`,
    });
  }

  #showUnfinished(calls, isActive) {
    const state = JSON.stringify([calls, isActive]);
    if (state === this.#unfinished) return false;
    this.#unfinished = state;
    byId("unfinished").replaceChildren(...calls.map((call) => unfinishedNode(call, isActive)));
    return true;
  }

  #toBottom() {
    byId("timeline").scrollTop = byId("timeline").scrollHeight;
  }
}

function wordsOf({ kind, tool, gist, output, text, fields, changes, hosts }) {
  const parts = [
    tool ?? kind,
    gist,
    output,
    text,
    fields,
    changes,
    hosts?.map((host) => host.name),
  ];
  return parts.flat(2).join(" ").toLowerCase();
}
