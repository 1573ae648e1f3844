"""One policy on one set of logged episodes: what the estimates of the reward and of the outcomes have in common."""

from dataclasses import dataclass
from functools import cached_property

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy import doubts, importance_sampling
from offline_rl.evaluation.off_policy.behaviour_model import BehaviourModel
from offline_rl.evaluation.off_policy.fqe import FittedQ, FittedValue
from offline_rl.evaluation.off_policy.functions.module import FunctionModule
from offline_rl.evaluation.off_policy.gain_verdict import Gains
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps, WeightedTerms
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.evaluation.off_policy.results import Estimate, Gain, Unavailable
from offline_rl.evaluation.off_policy.settings import EstimateSettings
from offline_rl.evaluation.off_policy.shared_models import SharedModels
from offline_rl.evaluation.statistics import around, clipped
from offline_rl.policy.module_policy import ModulePolicy

ONE_PERIOD = "It judges one period from the log's own states, not the long run."
NO_DENSITY = "Importance weights cannot judge a policy that puts out exact numbers."


def obstacle_to_weights(module: ModulePolicy) -> str | None:
    """Why importance weights cannot judge this kind of policy, whatever the log, or None."""
    if module.has_density:
        return None
    kind = "a flow policy has no density" if module.is_flow else "a chunk of actions has no density for a single step"
    return f"Importance weights need the probability of each action, and {kind}."


def obstacle_to_fqe(module: ModulePolicy) -> str | None:
    """Q of single steps would judge a policy that predicts anew at each, which may do much better or worse.

    Q of whole chunks would be biased wherever the log's later actions responded to what happened in between.
    """
    if module.chunk.executed == 1:
        return None
    return (
        "Fitted Q evaluation judges a policy that decides at every step, and this one plays "
        f"{module.chunk.executed} actions at a time."
    )


@dataclass(frozen=True)
class ColumnGains:
    """The estimators' undiscounted gains in one column: the reward, or an outcome."""

    episodes: EpisodeSteps
    gains: Gains
    doubly_robust: WeightedTerms | None = None
    """That estimator's terms, by which two policies are compared episode by episode."""


@dataclass
class PolicyOnLog:
    module: ModulePolicy
    log: LoggedEpisodes
    outputs: PolicyOutputs
    episodes: EpisodeSteps
    running: bool
    leak_doubts: list[str]
    """Why these episodes are no fair test of the policy."""
    settings: EstimateSettings
    models: SharedModels
    monitor: ProgressMonitor

    @property
    def one_step(self) -> bool:
        return bool(self.episodes.lengths.max() == 1)

    @cached_property
    def behaviour(self) -> BehaviourModel:
        return self.models.behaviour(self.outputs, self.log.lengths, self.monitor)

    @property
    def agrees(self) -> Array | None:
        """A mask of the steps at which the policy makes the logged choice. None unless it is greedy and discrete."""
        if self.outputs.weighted_is_stochastic:
            return None
        return self.outputs.steps["weighted_log_probability"].isfinite().numpy()

    @property
    def without_density(self) -> Unavailable:
        return Unavailable(unavailable=obstacle_to_weights(self.module) or NO_DENSITY)

    @cached_property
    def support_doubts(self) -> list[str]:
        policy, logged = (self.behaviour.log_probabilities(self.outputs.steps[name]) for name in ("greedy", "logged"))
        outside_range = self.outputs.fit_metrics().outside_range
        return doubts.check_support(policy.numpy(), logged.numpy(), outside_range) + doubts.check_gaps(
            self.share_in_gaps
        )

    @property
    def share_in_gaps(self) -> float:
        return self.behaviour.share_in_gaps(self.outputs.steps["deployed"][:, 0])

    def importance_weights(self, fitted: bool) -> Array | None:
        """[steps], from the `fitted` or the logged propensities. None if the log or the policy lacks probabilities."""
        steps = self.outputs.steps
        if "weighted_log_probability" not in steps:
            return None
        if fitted:
            log_propensities = self.behaviour.log_probabilities(steps["logged"], clipped=True)
        elif "action_logp" in steps and not steps["action_logp"].isnan().any():
            log_propensities = steps["action_logp"]
        else:
            return None
        return self.episodes.weights((steps["weighted_log_probability"].double() - log_propensities).numpy())

    def weighted_estimate(
        self, episodes: EpisodeSteps, terms: WeightedTerms, doubt_rare: bool = True
    ) -> Estimate | Unavailable:
        if not terms.weights.any():
            return Unavailable(unavailable="No logged episode did what the policy does for long enough.")
        value, gain = importance_sampling.with_intervals(terms.values, episodes.returns, terms.divisors)
        return Estimate(
            **clipped(value, *episodes.return_bounds).model_dump(),
            gain=clipped(gain, *episodes.gain_bounds),
            policy="stochastic" if self.outputs.weighted_is_stochastic else "greedy",
            effective_sample_size=importance_sampling.effective_sample_size(terms.weights),
            doubts=self.leak_doubts + doubts.check_weights(terms.weights, episodes.returns if doubt_rare else None),
        )

    def q_doubts(self, fqe: FittedQ, fitted: FittedValue, returns: Array) -> list[str]:
        """The doubts about a fit of Q itself."""
        min_updates = fqe.default_updates if self.settings.fqe_updates else fqe.default_updates // 2
        hidden = self.module.hidden_inputs if isinstance(self.module, FunctionModule) else []
        return [
            *doubts.check_hidden_inputs(hidden),
            *doubts.check_fit(fqe.updates, max(min_updates, fitted.needed_updates)),
            *doubts.check_behaviour_value(fitted.on_log, fitted.on_log_margin, returns),
        ]

    def column_gains(
        self,
        episodes: EpisodeSteps,
        fitted: FittedValue,
        fqe_doubts: list[str],
        replay: Gain | Unavailable,
        doubt_rare: bool,
    ) -> ColumnGains:
        """For episodes that end. `episodes` and `fitted` are undiscounted."""
        gain = around(fitted.value - episodes.returns.mean(), fitted.gain_errors.margin)
        fqe = Gain(
            **clipped(gain, *episodes.gain_bounds).model_dump(),
            on_log=fitted.on_log,
            errors=fitted.gain_errors,
            doubts=fqe_doubts,
        )
        gains: Gains = {"dr": self.without_density, "fqe": fqe, "replay": replay}
        if (weights := self.deployed_weights) is None:
            return ColumnGains(episodes, gains)
        terms = importance_sampling.weighted_terms(episodes, weights, (fitted.q, fitted.v))["dr"]
        estimate = self.weighted_estimate(episodes, terms, doubt_rare)
        if isinstance(estimate, Unavailable):
            return ColumnGains(episodes, gains | {"dr": estimate})
        # For the behaviour policy every importance weight is 1 and Q cancels, so `on_log` is exactly 0.
        errors = importance_sampling.errors_of(terms.values - episodes.returns)
        gains["dr"] = Gain(**estimate.gain.model_dump(), on_log=0, errors=errors, doubts=estimate.doubts)
        return ColumnGains(episodes, gains, terms)

    def replay_gains(self, episodes: EpisodeSteps, replay: Gain | Unavailable) -> ColumnGains:
        """Where only the replay can judge: a running log's long run, and a policy that plays chunks."""
        if not self.running and (obstacle := obstacle_to_fqe(self.module)):
            fqe, doubly_robust = Unavailable(unavailable=obstacle), self.without_density
        else:
            fqe = doubly_robust = Unavailable(unavailable=ONE_PERIOD)
        return ColumnGains(episodes, {"dr": doubly_robust, "fqe": fqe, "replay": replay})

    @cached_property
    def deployed_weights(self) -> Array | None:
        """The weights of the policy as it is deployed. If the log has no propensities, the behaviour model's serve."""
        if self.outputs.weighted_is_stochastic and not self.outputs.deployed_is_stochastic:
            return None
        weights = self.importance_weights(self.settings.behaviour == "fitted")
        return self.importance_weights(fitted=True) if weights is None else weights
