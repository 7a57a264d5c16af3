// One trial, opened beside the report.

let packedTries;

async function openTrial(trial) {
  packedTries ??= byId("tries").textContent.split(" ");
  const tries = await unpack(packedTries[trial.index]);
  const [dialog, body] = [byId("trial"), el("div")];
  const choose = (chosen) => {
    const isLast = chosen === tries.at(-1);
    body.replaceChildren(
      ...tryParts(trial, chosen, isLast ? trial.flags : [])
        .flat(2)
        .filter(Boolean),
    );
  };
  const options = tries.map((each, at) =>
    el(
      "option",
      { value: at, selected: true },
      `Try ${each.try}: ${each.cause ? `invalid, ${each.cause}` : each.outcome}`,
    ),
  );
  choose(tries.at(-1));
  dialog.replaceChildren(
    el(
      "header",
      el("h1.clip", trial.task),
      el("span.soft", `attempt ${trial.attempt}`),
      pill(verdict(trial), trial.outcome),
      tries.length > 1 &&
        el("select", { ariaLabel: "Try", onchange: (e) => choose(tries[e.target.value]) }, options),
      el("button", { onclick: () => dialog.close() }, "Close"),
    ),
    body,
  );
  dialog.showModal();
  dialog.scrollTop = 0;
}

function tryParts(trial, { times, detail, notes, facts, verifier, files, changed, calls }, flags) {
  const flagged = new Set(flags.map((flag) => flag.receipt));
  const card = (call) => {
    const node = callCard(call, () => call.whole);
    // A separate verifier's receipts follow the agent's, and are numbered from 1 again.
    node.classList.toggle("flagged", flagged.delete(call.receipt));
    return node;
  };
  return [
    el(
      "dl.stats",
      stat(trial.tries > 1 ? "Cost of all tries" : "Cost", price(trial.cost_usd)),
      Object.entries(times).map(([phase, seconds]) =>
        stat(phase[0].toUpperCase() + phase.slice(1), duration(seconds)),
      ),
    ),
    trial.broken && el("p.warning.warn", `This task is broken: ${trial.broken}`),
    flags.map(({ kind, path, change, receipt }) =>
      el(
        "p.warning.warn",
        `⚑ Receipt ${receipt}: ${FLAGS[kind]}. `,
        el("code", `${path} (${change})`),
      ),
    ),
    notes.map((note) => el("p.warning.plain", note)),
    detail && el("pre", detail),
    fieldList(facts),
    verifier.map(([name, text]) => [el("h2", name), el("pre", text || "It printed nothing.")]),
    el("h2", `${counted(changed, "path")} changed by the agent`),
    pathList(files, changed),
    el("h2", counted(calls.length, "call")),
    calls.map((call, at) => [
      call.by_agent !== calls[at - 1]?.by_agent &&
        el("h3", call.by_agent ? "The agent" : "Set-up and verifying"),
      card(call),
    ]),
  ];
}
