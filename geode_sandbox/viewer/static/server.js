// Asking the viewer's server, once or again and again.

import { byId } from "./parts.js";

const problems = new Map();

export async function ask(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error(
      "The viewer has stopped. Run `geode-sandbox view` again, and open its new address.",
    );
  });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw new Error(error);
}

/** Shows, or with no error clears, the problem of one part of the page. */
export function report(part, error) {
  error ? problems.set(part, error.message) : problems.delete(part);
  const text = [...new Set(problems.values())].join(" ");
  if (byId("problem").textContent !== text) byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

/** Runs `step` until the returned function is called. A step that gives true is run again at once. */
export function poll(part, milliseconds, step) {
  let isOver = false;
  (async () => {
    while (!isOver) {
      let hasMore = false;
      try {
        hasMore = await step(() => isOver);
        if (!isOver) report(part);
      } catch (error) {
        if (!isOver) report(part, error);
      }
      const pause = document.hidden ? 3000 : milliseconds;
      if (!hasMore) await new Promise((resolve) => setTimeout(resolve, pause));
    }
  })();
  return () => {
    isOver = true;
    report(part);
  };
}
