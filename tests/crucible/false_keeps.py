"""How often the rule keeps a candidate that is no better. `scripts/false-keeps` prints a table."""

import random
from functools import cache

from geode_sandbox.crucible.comparison import compare, shortfalls
from geode_sandbox.crucible.defaults import default_rule


def keep_rate(rule, tasks, trials, runs, gain=0.0):
    """Each trial is a coin toss, which is the noisiest that a task can be."""
    generator = random.Random(f"{tasks} {trials}")

    def score(chance):
        return sum(generator.random() < chance for _ in range(trials)) / trials

    @cache
    def is_kept(pairs):
        before, after = (dict(enumerate(side)) for side in zip(*pairs, strict=True))
        return not shortfalls(rule, tasks, tasks, compare(rule, before, after))

    packs = (sorted((score(0.5), score(0.5 + gain)) for _ in range(tasks)) for _ in range(runs))
    return sum(is_kept(tuple(pack)) for pack in packs) / runs


if __name__ == "__main__":
    print("| Tasks | Confidence | 1 trial | 3 trials | 5 trials | At 0.885 | Real gain of 0.25 |")
    print("|---|---|---|---|---|---|---|")
    for size in (6, 10, 20, 50):
        ours = default_rule(size)
        loose = ours.model_copy(update={"confidence_level": 0.885})
        rates = [keep_rate(ours, size, trials, 2000) for trials in (1, 3, 5)]
        rates += [keep_rate(loose, size, 3, 2000), keep_rate(ours, size, 3, 500, gain=0.25)]
        cells = [size, ours.confidence_level, *(f"{rate:.1%}" for rate in rates)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
