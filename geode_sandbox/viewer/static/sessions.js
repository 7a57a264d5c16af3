// The list of sessions.

import { arrange, byId, count, counted, el, toneOf } from "./parts.js";

const STEP = 100;
const ages = new Intl.RelativeTimeFormat("en", { style: "narrow" });

export class SessionList {
  #all = [];
  #links = new Map();
  #limit = STEP;
  #current = null;
  #more = el("button", { onclick: () => this.#show(this.#limit + 5 * STEP) });
  #none = el("p.empty", "No session matches.");

  constructor() {
    byId("find-session").oninput = () => this.#show(STEP);
  }

  update(sessions) {
    this.#all = sessions;
    this.#show(this.#limit);
  }

  choose(id) {
    this.#current = id;
    this.#show(Math.max(this.#limit, this.#matching().findIndex((s) => s.session === id) + 1));
    this.#links.get(id)?.scrollIntoView({ block: "nearest" });
  }

  step(by) {
    const sessions = this.#matching();
    const next = sessions[sessions.findIndex((each) => each.session === this.#current) + by];
    if (next) location.hash = next.session;
  }

  #matching() {
    const words = byId("find-session").value.toLowerCase().split(" ");
    return this.#all.filter(({ session, title, status }) => {
      const text = `${session} ${title} ${status}`.toLowerCase();
      return words.every((word) => text.includes(word));
    });
  }

  #show(limit) {
    this.#limit = limit;
    const sessions = this.#matching();
    const links = sessions.slice(0, limit).map((each) => [each.session, this.#link(each)]);
    this.#links = new Map(links);
    const nodes = [...this.#links.values()];
    this.#more.textContent = `${count(sessions.length - limit)} more`;
    if (sessions.length > limit) nodes.push(this.#more);
    if (this.#all.length && !sessions.length) nodes.push(this.#none);
    arrange(byId("sessions"), nodes);
  }

  #link({ session, title, status, receipts, created_at }) {
    const link = this.#links.get(session) ?? el("a", { href: `#${session}` });
    const facts = `${status.replaceAll("_", " ")} · ${counted(receipts, "receipt")} · ${age(created_at)}`;
    if (link.textContent !== (title || session) + facts) {
      link.replaceChildren(
        el("p.clip", title || session),
        el("p.clip", el(`span.dot.${toneOf(status)}`), facts),
      );
    }
    link.ariaCurrent = String(session === this.#current);
    return link;
  }
}

function age(moment) {
  const minutes = Math.floor((Date.now() / 1000 - moment) / 60);
  if (minutes < 1) return "now";
  if (minutes < 60) return ages.format(-minutes, "minute");
  if (minutes < 1440) return ages.format(-Math.floor(minutes / 60), "hour");
  return ages.format(-Math.floor(minutes / 1440), "day");
}
