// What the viewer and the benchmark report both draw. It imports nothing, so the report can
// inline it. Nothing here parses HTML: a string only ever becomes a text node.

const MARKS = { created: "+", modified: "~", deleted: "−" };
const TONES = {
  good: ["ok", "completed", "natural"],
  live: ["active", "running", "waiting", "approved"],
  plain: ["idle", "allowed", "abandoned", "reconciled", "cancelled", "user_cancelled"],
  warn: ["interrupted", "uncertain", "timeout", "forced_text"],
};
const HOSTS_SHOWN = 6;

/** `el("a.big", {href}, "text", child)`. A child that is empty, false or 0 is left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

export const byId = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const money = (usd) => `$${usd.toFixed(usd && usd < 0.1 ? 4 : 2)}`;
export const toneOf = (word) => Object.keys(TONES).find((t) => TONES[t].includes(word)) ?? "bad";
export const pill = (word, tone = toneOf(word)) =>
  el(`span.pill.${tone}`, word.replaceAll("_", " "));
export const stat = (name, value) => el("div", el("dt", name), el("dd", value));
export const mark = (kind) => el(`span.mark.${kind}`, { title: kind }, MARKS[kind]);

export function duration(seconds) {
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function fieldList(fields) {
  return el(
    "dl.fields",
    fields.map(([name, value]) => [el("dt", name), el("dd", el("pre", value))]),
  );
}

export function pathList(changes, total = changes.length, ignored = 0) {
  const more = total - ignored - changes.length;
  const rest = [more > 0 && `${count(more)} more`, ignored && counted(ignored, "ignored path")];
  return (
    total > 0 &&
    el(
      "ul.paths.mono",
      changes.map(([kind, path]) => el("li", mark(kind), path)),
      rest.some(Boolean) && el("li.soft", rest.filter(Boolean).join(", ")),
    )
  );
}

function hostList(hosts = [], limit = Infinity) {
  const chips = hosts
    .slice(0, limit)
    .map(({ name, allowed, count, why }) =>
      el(
        `span.pill.${allowed ? "plain" : "bad"}`,
        { title: why },
        `${allowed ? "→" : "blocked"} ${name}${count > 1 ? ` ×${count}` : ""}`,
      ),
    );
  const more = hosts.length > limit && el("span.soft", `${hosts.length - limit} more`);
  return hosts.length > 0 && el("div.row", chips, more);
}

/** `call` is from web/calls.py. `load` gives the rest of it, when it is first opened. */
export function callCard(call, load, extras = () => []) {
  const output = (text) => text && el("pre.output", text);
  const details = el(
    "details",
    el(
      "summary",
      el("span.ordinal", call.receipt ? String(call.receipt) : ""),
      el("b.clip", call.tool),
      el("code.clip", call.gist),
      call.child && pill(`child ${call.child}`, "live"),
      call.gate && Object.assign(pill(call.gate), { title: call.decision }),
      call.gate !== "refused" && pill(call.status),
      el("span.took", call.seconds != null && duration(call.seconds)),
    ),
  );
  details.addEventListener(
    "toggle",
    async () => {
      const whole = await Promise.resolve(load()).catch((error) => ({ notes: [error.message] }));
      details.append(
        el(
          "div.body",
          fieldList([
            ...(call.decision ? [["gate", call.decision]] : []),
            ...(whole.arguments ?? []),
          ]),
          output(whole.output),
          whole.notes?.map((note) => el("p.notes", note)),
          pathList(whole.changes ?? [], call.changed),
          hostList(call.hosts),
          extras(),
        ),
      );
    },
    { once: true },
  );
  return el(
    "article.call.card",
    details,
    el(
      "div.body",
      output(call.output),
      pathList(call.changes ?? [], call.changed, call.ignored),
      hostList(call.hosts, HOSTS_SHOWN),
      extras(),
    ),
  );
}

/** Runs `keys[key]` on a plain key press, unless the user is typing. */
export function onKeys(keys) {
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input[type=search], select");
    if (isTyping && event.key === "Escape") event.target.blur();
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  });
}

export function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme ?? system) === "dark" ? "light" : "dark";
}

/** Makes `nodes` the children, and leaves in place those that are, so focus and selection stay. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
