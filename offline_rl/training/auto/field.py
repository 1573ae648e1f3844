"""The candidates that suit a dataset, and the ordinary job that trains each."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from offline_rl.algorithms.auto import Auto, Family
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.bc import BC
from offline_rl.algorithms.constant_action import ConstantAction
from offline_rl.algorithms.cql import CQL
from offline_rl.algorithms.flow_bc import FlowBC
from offline_rl.algorithms.fql import FQL
from offline_rl.algorithms.iql import IQL
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.algorithms.reward_model import RewardModel
from offline_rl.code_references import Spec
from offline_rl.config.job import EvaluationSettings, Job
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.action_pieces import ChooseAction
from offline_rl.connectors.module_pipelines import describe, make_connectors
from offline_rl.connectors.pipeline import DEFAULTS, as_piece
from offline_rl.connectors.target_pieces import OutcomePenalty
from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.sources.robots.conventions import robot_records
from offline_rl.storage.dataset import Dataset
from offline_rl.training.algorithm_choice import takes_actions_of
from offline_rl.training.auto.splits import has_several_agents

_QUICK_CRITICS_RATE = 1e-3
"""At IQL's default rate, values do not reach back over a long horizon within a short round."""
_FQL_CAUTION = 30
_PENALTY_LEVELS = (0.5, 2, 8)
"""What one standard deviation of a limited outcome costs, in standard deviations of the reward."""


@dataclass(frozen=True)
class Candidate:
    name: str
    algorithm: Algorithm
    family: str
    """Of the candidates of one family, only the best goes on to the next round."""
    penalties: tuple[tuple[str, float], ...] = ()
    """Stored outcome columns, each with the weight at which it is taken off the reward."""
    samples: bool = False


CLONE = Candidate("clone", BC(), "clone")
SAMPLING_CLONE = Candidate("sampling clone", BC(), "clone", samples=True)
FLOW_CLONE = Candidate("flow_bc", FlowBC(), "flow_bc")


def _families(job: Job, dataset: Dataset) -> Collection[Family]:
    """Flows take several times as long as the others, so by default they run only on demonstrations and chunks."""
    assert isinstance(job.algorithm, Auto)
    if job.algorithm.among is not None:
        return job.algorithm.among
    if _has_chunks(job) or dataset.manifest.statistics.returns is None:
        return ("flow_bc", "fql")
    families: tuple[Family, ...] = ("constant", "reward_model", "iql", "cql", "marwil")
    return (*families, "flow_bc") if robot_records(dataset) else families


def may_fall_back_on_flow(job: Job, dataset: Dataset) -> bool:
    """Whether a flow may replace a plain clone that turns out to average the log's ways of acting."""
    assert isinstance(job.algorithm, Auto)
    is_single_agent = not has_several_agents(dataset)
    return job.algorithm.among is None and is_single_agent and takes_actions_of(FLOW_CLONE.algorithm, dataset)


def _has_chunks(job: Job) -> bool:
    return job.action_chunk is not None and job.action_chunk.length > 1


def is_tried(candidate: Candidate, job: Job, dataset: Dataset) -> bool:
    algorithm = candidate.algorithm
    return (
        candidate.family in _families(job, dataset)
        and (algorithm.takes_chunks or not _has_chunks(job))
        and takes_actions_of(algorithm, dataset)
    )


def _by_caution(layout: ActionLayout, one_step: bool) -> Iterator[Candidate]:
    weight = CQL().weight_for(layout)
    iql = IQL() if one_step else IQL(learning_rate=_QUICK_CRITICS_RATE)
    levels: dict[str, dict[str, Algorithm]] = {
        "iql": {"": iql, "cautious": iql.model_copy(update={"expectile": 0.7, "beta": 1.5})},
        "cql": {"": CQL(), "bold": CQL(conservative_weight=weight / 5)},
        "marwil": {"": MARWIL(), "bold": MARWIL(beta=4.0)},
        "constant": {"": ConstantAction()},
        "fql": {"": FQL(), "cautious": FQL(alpha=_FQL_CAUTION * FQL().alpha)},
    }
    if one_step:
        levels["reward_model"] = {"": RewardModel(), "bold": RewardModel(prior_weight=0.01, weight_decay=0.1)}
    for family, algorithms in levels.items():
        for level, algorithm in algorithms.items():
            yield Candidate(f"{level} {family}".strip(), algorithm, family)


def challengers(job: Job, dataset: Dataset, outcome_prices: Mapping[str, float]) -> list[Candidate]:
    """Every candidate but the clone. `outcome_prices` has the reward's deviation over each limited column's."""
    layout = ActionLayout(next(iter(dataset.spaces.values())).action)
    one_step = dataset.manifest.statistics.lengths.max == 1
    discount = {"discount": job.algorithm.discount}
    field = [
        Candidate(candidate.name, candidate.algorithm.model_copy(update=discount), candidate.family)
        for candidate in _by_caution(layout, one_step)
        if is_tried(candidate, job, dataset)
    ]
    clones = [FLOW_CLONE] if is_tried(FLOW_CLONE, job, dataset) else []
    if not field and not clones:
        advice = "With action_chunk, add fql or flow_bc." if _has_chunks(job) else "Add iql or marwil."
        raise InputError(f"No kind of candidate in algorithm.among suits {dataset.reference}. {advice}")
    if not field or not outcome_prices:
        return field + clones
    base = next((candidate for candidate in field if candidate.family == "reward_model"), field[0])
    for level in _PENALTY_LEVELS:
        penalties = tuple((column, level * price) for column, price in outcome_prices.items())
        name = f"{base.name}, penalty {level}"
        field.append(Candidate(name, base.algorithm, name, penalties))
    return field + clones


def outcome_prices(dataset: Dataset, names: Sequence[str], rows: Array) -> dict[str, float]:
    """For each of those outcomes' stored columns, the deviation of a step's reward over its own, in those rows."""
    if not names:
        return {}
    columns = dataset.step_values(["reward", *(dataset.outcomes[name] for name in names)], rows)
    deviations = {column: float(np.std(values)) for column, values in columns.items()}
    reward = deviations.pop("reward") or 1.0
    return {column: reward / deviation for column, deviation in deviations.items() if deviation > 0}


def candidate_job(job: Job, dataset: Dataset, candidate: Candidate, updates: int) -> Job:
    """The job that trains one candidate. It is not evaluated on its own."""
    pieces = [OutcomePenalty(column, weight).spec() for column, weight in candidate.penalties]
    pieces.append(ChooseAction(sample=candidate.samples).spec())
    with_pieces = partial(_with_pieces, job, dataset, pieces, candidate.algorithm.needs)
    modules = {
        name: module.model_copy(update={"connectors": with_pieces(module.connectors)})
        for name, module in job.modules.items()
        if module.connectors is not None
    }
    return job.model_copy(
        update={
            "algorithm": candidate.algorithm,
            "connectors": with_pieces(job.connectors),
            "modules": job.modules | modules,
            "limits": {},
            "training": job.training.model_copy(update={"updates": updates}),
            "evaluation": EvaluationSettings(env=job.evaluation.env, episodes=0, every=0),
        }
    )


def _with_pieces(job: Job, dataset: Dataset, pieces: list[Spec], needs: Collection[str], supplied: Any) -> Any:
    """The user's connectors with those pieces at the start, and without the targets that this candidate has no use for.

    The last of the pieces chooses the action. If the user's connectors say how to do that, it is left out.
    """

    def is_needed(spec: Spec) -> bool:
        needed_for = getattr(as_piece(spec), "needed_for", None)
        return not needed_for or not needed_for.isdisjoint(needs)

    if not isinstance(supplied, list):
        defaults = [pipeline for pipeline in DEFAULTS if getattr(job.default_connectors, pipeline)]
        pipelines = describe(make_connectors(supplied, next(iter(dataset.spaces.values())), defaults))
        assert isinstance(pipelines, dict)
        return pipelines | {"learner": [*filter(is_needed, pieces[:-1] + pipelines["learner"])]}
    chooses = any(spec["type"] == ChooseAction.type_name() for spec in supplied)
    added = pieces[:-1] if chooses or not job.default_connectors.module_to_env else pieces
    return [*added, *filter(is_needed, supplied)]
