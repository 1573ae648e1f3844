"""Few jobs in which every pair of features meets, and the manual's table of those pairs."""

from itertools import combinations, product

from offline_rl.algorithms.catalogue import ALGORITHMS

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
    ("cql", "mixed"): "mix discrete and continuous parts",
    **{(name, "unbounded"): "finite bounds" for name in ("cql", "td3_bc", "rebrac")},
    **{(name, kind): "is for continuous actions" for name in ("td3_bc", "rebrac") for kind in ("discrete", "mixed")},
}
PARTLY = {("agents", "estimates"): "the estimators judge one"}


def _pairs_in(levels):
    return set(combinations(filter(None, levels), 2))


PAIRS = {pair for one, other in combinations(FEATURES.values(), 2) for pair in product(one, other) if all(pair)}


def covering_jobs():
    """Each covers the most pairs that are left, with the fewest features."""
    candidates = [(levels, _pairs_in(levels)) for levels in product(*FEATURES.values())]
    candidates = [(levels, own) for levels, own in candidates if own.isdisjoint(REFUSED)]
    left, jobs = PAIRS - REFUSED.keys(), []

    def newly_covered(own):
        # A job whose estimates are unavailable shows nothing of how they go with its other features.
        shown = own if own.isdisjoint(PARTLY) else {pair for pair in own if "estimates" not in pair} | PARTLY.keys()
        return left & shown

    while left:
        levels, own = max(candidates, key=lambda each: (len(newly_covered(each[1])), -len(each[1])))
        jobs.append(dict(zip(FEATURES, levels, strict=True)))
        left -= newly_covered(own)
    return jobs


def table():
    levels = [level for own in FEATURES.values() for level in own if level]

    def cell(*pair):
        pair = tuple(sorted(pair, key=levels.index))
        return "no" if pair in REFUSED else "partly" if pair in PARTLY else "✓" if pair in PAIRS else ""

    rows, columns = levels[len(ALGORITHMS) :], levels[:-1]
    lines = [
        ["", *columns],
        *(
            [f"**{row}**", *(cell(row, own) if levels.index(own) < levels.index(row) else "" for own in columns)]
            for row in rows
        ),
    ]
    text = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([text[0], "|" + "---|" * len(lines[0]), *text[1:]]) + "\n"
