"""Chooses the spaces that a module is trained in: the dataset's, with "other" and all that its `init` knew."""

from collections.abc import Mapping
from dataclasses import replace

from gymnasium.spaces import Discrete, MultiDiscrete

from offline_rl.connectors.feature_kinds import is_embedded
from offline_rl.connectors.input_growth import opaque_piece
from offline_rl.episodes.source_table_naming import OTHER
from offline_rl.episodes.space_growth import with_choices_of, with_vocabularies
from offline_rl.episodes.space_merging import aligned_to
from offline_rl.episodes.spaces import AgentSpaces, categories, leaves, space_mismatch
from offline_rl.errors import InputError, warn
from offline_rl.formatting import listing
from offline_rl.models.settings import ModelSettings
from offline_rl.policy.module_policy import ModulePolicy


def _ending_in_other(*vocabularies: list[str]) -> list[str]:
    return [*dict.fromkeys(word for words in vocabularies for word in words if word != OTHER), OTHER]


def new_spaces(logged: AgentSpaces, seen: Mapping[str, list[str]]) -> AgentSpaces:
    """`seen` has the words that will be trained on. Any other is then one that the policy has never seen."""
    return with_vocabularies(logged, {name: _ending_in_other(words) for name, words in seen.items()})


def matched_by_name(policy: AgentSpaces, logged: AgentSpaces, source: str) -> AgentSpaces:
    """The dataset's spaces, with the policy's column order, and its choices and categories before any new ones.

    `source` names the policy in errors.
    """
    # A lone column cannot be mistaken for another, whatever it is called.
    multi_column = {role: names for role, names in policy.naming.columns.items() if len(names) > 1}
    try:
        logged = aligned_to(replace(policy, naming=replace(policy.naming, columns=multi_column)), logged)
    except InputError as error:
        raise InputError(f"{source} was trained on other columns than this dataset has. {error}") from None
    if differing := policy.naming.vocabularies.keys() ^ logged.naming.vocabularies.keys():
        raise InputError(f"{source} was trained on other categories of {min(differing)} than this dataset has.")
    grown, covering = with_choices_of(policy, logged), with_choices_of(logged, policy)
    if problem := space_mismatch(grown, covering, bounds=False):
        raise InputError(f"{source} was trained on other spaces: in this dataset {problem}.")
    return with_vocabularies(covering, grown.naming.vocabularies)


def grown_spaces(source: ModulePolicy, logged: AgentSpaces, seen: Mapping[str, list[str]], init: str) -> AgentSpaces:
    """As `new_spaces`, for a module that starts from `source`."""
    spaces = matched_by_name(source.spaces, logged, init)
    known = source.spaces.naming.observed_vocabularies()
    if source.model.encoder is not None or opaque_piece(source.connectors) is not None:
        vocabularies = known
        reason = "its own encoder or piece has a fixed input"
    else:
        vocabularies = {name: _ending_in_other(words, seen[name]) for name, words in known.items()}
        embedded, one_hot = _category_counts(source, with_vocabularies(spaces, vocabularies))
        # One limit tells one-hot columns from embedded ones, so the first cannot outgrow the second.
        for name in one_hot.keys() & known.keys() if embedded else ():
            room = max(min(embedded.values()) - 2, len(known[name]) - (OTHER in known[name]))
            vocabularies[name] = _ending_in_other(vocabularies[name][:room])
        reason = "it has that column one-hot, with no room for more"
    for name, words in vocabularies.items():
        if OTHER not in words and (unknown := spaces.naming.vocabularies[name][len(words) :]):
            raise InputError(f"{init} cannot take new values of {name}, since {reason}: {listing(unknown)}.")
        if unlearned := sorted(set(seen[name]) - set(words)):
            warn(
                f"{init} treats these values of {name} as {OTHER}, since {reason}: {listing(unlearned)}. "
                "Train without init to learn them."
            )
    return with_vocabularies(spaces, vocabularies)


def grown_model(source: ModulePolicy, spaces: AgentSpaces) -> ModelSettings:
    """The source's model, with a limit under which a category that it has one-hot stays so."""
    limit = source.model.one_hot_limit
    largest = max(_category_counts(source, spaces)[1].values(), default=0)
    return (
        source.model
        if limit is None or largest <= limit
        else source.model.model_copy(update={"one_hot_up_to": largest})
    )


def _category_counts(source: ModulePolicy, spaces: AgentSpaces) -> tuple[dict[str, int], dict[str, int]]:
    """The sizes in `spaces` of the observed categories that `source` embeds, and of those that it has one-hot."""
    embedded: dict[str, int] = {}
    one_hot: dict[str, int] = {}
    source_leaves = source.spaces.columns()
    for name, leaf in leaves(spaces.observation, "obs").items():
        if isinstance(leaf, Discrete | MultiDiscrete) and name in source_leaves:
            counts = embedded if is_embedded(source_leaves[name], source.model.one_hot_limit) else one_hot
            counts[name] = int(categories(leaf)[0].max())
    return embedded, one_hot
