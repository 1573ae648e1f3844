"""A small set of jobs that covers every pair of features, and the manual's table of those pairs."""

from itertools import combinations, product

from offline_rl.algorithms.catalogue import ALGORITHMS
from support.learning import CONTINUOUS_ONLY

# The first level of each is the plainest.
FEATURES = {
    "algorithm": list(ALGORITHMS),
    "actions": ["bounded", "discrete", "unbounded", "mixed"],
    "observations": ["vector", "nested", "image"],
    "memory": [None, "lstm", "attention"],
    "agents": [None, "agents"],
    "learners": [None, "learners"],
    "engine": [None, "ray"],
    "streamed": [None, "streamed"],
    "resume": [None, "resume"],
    "estimates": [None, "estimates"],
    "export": [None, "export"],
}
REFUSED = {
    **{(name, "mixed"): "mix discrete and continuous parts" for name in ("cql", "reward_model")},
    **{(name, "unbounded"): "finite bounds" for name in ("cql", "td3_bc", "rebrac", "reward_model")},
    **{(name, kind): "is for continuous actions" for name in CONTINUOUS_ONLY for kind in ("discrete", "mixed")},
}
PARTLY = {("agents", "estimates"): "the estimators judge one"}


def _pairs_in(levels):
    return set(combinations(filter(None, levels), 2))


PAIRS = {pair for first, second in combinations(FEATURES.values(), 2) for pair in product(first, second) if all(pair)}


def covering_jobs():
    """A greedy cover: each job has the most pairs that are still uncovered, with the fewest features."""
    pairs_by_levels = {levels: _pairs_in(levels) for levels in product(*FEATURES.values())}
    candidates = {levels: pairs for levels, pairs in pairs_by_levels.items() if pairs.isdisjoint(REFUSED)}
    # Streaming through Ray starts a slow read for every window, so only one job does it.
    streamed_on_ray = [levels for levels, pairs in candidates.items() if ("ray", "streamed") in pairs]
    uncovered = PAIRS - REFUSED.keys()
    jobs = []

    def newly_covered(pairs):
        # A job whose estimates are unavailable shows nothing of how they go with its other features.
        if not pairs.isdisjoint(PARTLY):
            pairs = {pair for pair in pairs if "estimates" not in pair} | PARTLY.keys()
        return uncovered & pairs

    def score(levels):
        return len(newly_covered(candidates[levels])), -len(candidates[levels])

    while uncovered:
        best = max(candidates, key=score)
        jobs.append(dict(zip(FEATURES, best, strict=True)))
        uncovered -= newly_covered(candidates[best])
        if ("ray", "streamed") not in uncovered:
            while streamed_on_ray:
                del candidates[streamed_on_ray.pop()]
    return jobs


def table():
    levels = [level for feature_levels in FEATURES.values() for level in feature_levels if level]

    def cell(row, column):
        if levels.index(column) >= levels.index(row):
            return ""
        pair = (column, row)
        if pair in REFUSED:
            return "no"
        if pair in PARTLY:
            return "partly"
        return "✓" if pair in PAIRS else ""

    columns = levels[:-1]
    lines = [["", *columns]]
    for row in levels[len(ALGORITHMS) :]:
        lines.append([f"**{row}**", *(cell(row, column) for column in columns)])
    text = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([text[0], "|" + "---|" * len(lines[0]), *text[1:]]) + "\n"
