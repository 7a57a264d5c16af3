// One session's page: its heading, and the polling that feeds its timeline and its effects.

import { Effects } from "./effects.js";
import { byId, count, duration, el, money, pill, stat } from "./parts.js";
import { ask, poll } from "./server.js";
import { Timeline } from "./timeline.js";

const compact = new Intl.NumberFormat("en", { notation: "compact" });

export class SessionPage {
  #seen = { rows: 0, receipts: 0 };
  #about = null;
  #heading = "";
  #isOpen = false;
  #isStale = false;
  #chosen = null;

  constructor(id) {
    this.id = id;
    this.timeline = new Timeline(id);
    this.effects = new Effects(id);
    byId("about").replaceChildren();
    byId("panes").hidden = true;
    byId("receipt").oninput = ({ target: { value, max } }) => {
      history.replaceState(null, "", value === max ? `#${id}` : `#${id}/${value}`);
      this.choose(value === max ? null : Number(value), false);
    };
    this.close = poll("session", 400, (isOver) => this.#refresh(isOver));
  }

  choose(receipt, reveals = true) {
    this.#chosen = receipt;
    if (!this.#isOpen) return;
    this.timeline.choose(receipt);
    this.effects.choose(receipt, reveals);
  }

  async #refresh(isOver) {
    const news = await ask(`sessions/${this.id}?${new URLSearchParams(this.#seen)}`);
    if (isOver()) return false;
    const { about, entries, unfinished, rows, receipts, more } = news;
    // `settle` changes an earlier receipt, and a removed session's id can be taken again.
    const settles = this.#isOpen && entries.some((entry) => entry.tool === "settle");
    if (settles || (this.#about && this.#about.created_at !== about.created_at)) {
      location.reload();
      return false;
    }
    this.#isStale ||= entries.length > 0 || about.status !== this.#about?.status;
    this.#about = about;
    this.#seen = { rows, receipts };
    this.timeline.add(entries);
    this.#drawHeading();
    if (more) return true;
    const isActive = about.status === "active";
    if (this.#isStale) this.effects.update(this.timeline.entries, isActive);
    if (this.#isOpen) {
      this.timeline.update(this.#isStale, unfinished, isActive);
    } else {
      byId("panes").hidden = false;
      this.#isOpen = true;
      this.timeline.open(unfinished, isActive);
      this.choose(this.#chosen);
    }
    this.#isStale = false;
    return false;
  }

  #drawHeading() {
    const { session, title, status, model, image, repo, forked_from, receipts } = this.#about;
    const { cost_usd, usage, budget, created_at } = this.#about;
    const { entries } = this.timeline;
    const state = JSON.stringify([this.#about, entries.length]);
    if (state === this.#heading) return;
    this.#heading = state;
    document.title = `${title || session} · geode-sandbox`;
    const cost = cost_usd === null ? "unknown" : money(cost_usd);
    const tokens =
      usage && `${compact.format(usage.input_tokens)} / ${compact.format(usage.output_tokens)}`;
    byId("about").replaceChildren(
      el(
        "div",
        el("h1.clip", { title }, title || session),
        el(
          "p.row",
          pill(status),
          el("code", session),
          model && el("span.clip", { title: model }, model.replace(/^replay\/.*\//, "replay/")),
          el("span.clip", { title: "Image" }, image),
          repo && el("span.clip", { title: repo }, repo.split("/").findLast(Boolean)),
          forked_from && el("a", { href: `#${forked_from}` }, `forked from ${forked_from}`),
        ),
      ),
      el(
        "dl.stats",
        usage && stat("Cost", budget ? `${cost} of ${money(budget)}` : cost),
        usage?.input_tokens && stat("Tokens in / out", tokens),
        stat("Receipts", count(receipts)),
        stat("Refused", count(entries.filter((entry) => entry.gate === "refused").length)),
        stat("Time", duration(Math.max(0, (entries.at(-1)?.at ?? 0) - created_at))),
      ),
    );
  }
}
