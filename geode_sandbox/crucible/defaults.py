"""A promotion rule under which two equal agents give a KEEP at most one time in twenty."""

from geode_sandbox.crucible.contract import Promotion

FEWEST_TASKS = 6
"""With fewer, luck alone wins too often at any confidence."""

# A bootstrap of few values is surer of itself than it should be, so small packs ask for more.
_CONFIDENCE_FROM = ((20, 0.975), (10, 0.99), (0, 0.995))


def default_rule(tasks: int) -> Promotion:
    """It holds for any pack of at least this many tasks, each a family of its own."""
    least, confidence = next(each for each in _CONFIDENCE_FROM if tasks >= each[0])
    return Promotion(
        method="paired_bootstrap.v2",
        primary_metric="reward",
        materiality_pp=0.05,
        minimum_candidate_mean=0,
        confidence_level=confidence,
        minimum_tasks=max(least, FEWEST_TASKS),
        minimum_families=max(least, FEWEST_TASKS),
        bootstrap_samples=10_000,
    )
