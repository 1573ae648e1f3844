"""Promoted policies, and their actions."""

import re
from typing import Annotated, Any, Self

from fastapi import APIRouter, Request
from pydantic import AfterValidator, BaseModel, Field, model_validator

import offline_rl as orl
from offline_rl_api.app_state import service_of
from offline_rl_api.policy_batcher import ActingOptions
from offline_rl_api.request_models import REFERENCE
from offline_rl_api.rest.pagination import PAGE_SIZE, Limit, NumberCursor, Page, offset_page

router = APIRouter(prefix="/v1/policies", tags=["policies"])

_PLURALS = {
    "observation": "observations",
    "action_mask": "action_masks",
    "state": "states",
    "reward": "rewards",
    "info": "infos",
}


def _if_registered(dataset: str | None) -> str | None:
    return dataset if dataset is not None and re.fullmatch(REFERENCE, dataset) else None


class PolicyVersion(BaseModel):
    name: str
    version: int
    promoted: str
    run_id: str | None = None
    run_name: str | None = None
    updates: int
    dataset: Annotated[str | None, AfterValidator(_if_registered)]
    """Null if the run named a folder."""
    fingerprint: str
    verdict: dict[str, Any] | None
    verdict_text: str | None
    rolled_back: bool


class ActRequest(BaseModel, extra="forbid", allow_inf_nan=False):
    """One row under the singular keys, or many under the plural ones."""

    observation: Any = None
    action_mask: Any = None
    state: str | None = None
    reward: float | None = None
    info: dict[str, Any] | None = None
    observations: list[Any] | None = Field(default=None, min_length=1)
    action_masks: list[Any] | None = None
    states: list[str | None] | None = None
    rewards: list[float | None] | None = None
    infos: list[dict[str, Any] | None] | None = None
    agent: str | None = None
    sample: bool | None = None
    explore: float = Field(default=0, ge=0, le=1, description="The share of rows that get a random action.")

    @model_validator(mode="after")
    def _is_one_row_or_many(self) -> Self:
        if (self.observation is None) == (self.observations is None):
            raise ValueError("give either observation or observations")
        for singular, plural in _PLURALS.items():
            values = getattr(self, plural)
            if self.observations is None and values is not None:
                raise ValueError(f"with one observation, give {singular} and not {plural}")
            if self.observations is not None and getattr(self, singular) is not None:
                raise ValueError(f"with observations, give {plural} and not {singular}")
            if self.observations is not None and values is not None and len(values) != len(self.observations):
                raise ValueError(f"there are {len(self.observations)} observations, but {len(values)} {plural}")
        return self

    def rows(self) -> list[dict[str, Any]]:
        if self.observations is None:
            return [{singular: getattr(self, singular) for singular in _PLURALS}]
        columns = {singular: getattr(self, plural) for singular, plural in _PLURALS.items() if getattr(self, plural)}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class OneAction(BaseModel):
    name: str
    version: int
    action: Any
    probability: float | None
    outside: bool | None
    unknown: bool
    state: str | None
    restarted: bool


class ManyActions(BaseModel):
    name: str
    version: int
    actions: list[Any]
    probabilities: list[float | None]
    outside: list[bool | None]
    unknown: list[bool]
    states: list[str | None]
    restarted: list[bool]


@router.get("", response_model=Page[PolicyVersion])
def list_policies(cursor: NumberCursor = None, limit: Limit = PAGE_SIZE) -> dict[str, Any]:
    """The current version of each."""
    summaries = [policy.summary() for policy in orl.list_policies()]
    return offset_page(lambda start, stop: summaries[start:stop], cursor, limit)


@router.get("/{name}", response_model=PolicyVersion)
def get_policy(name: str) -> dict[str, Any]:
    return orl.find_policy(name).summary()


@router.post("/{name}/rollback", response_model=PolicyVersion)
def roll_back_policy(name: str) -> dict[str, Any]:
    """Undoes the last promotion, and gives the version that the name means again."""
    return orl.rollback(name).summary()


@router.post("/{name}/act")
async def act(name: str, body: ActRequest, request: Request) -> OneAction | ManyActions:
    """The policy's actions. `name` is NAME or NAME@VERSION."""
    options = ActingOptions(body.agent, body.sample, body.explore)
    policy, rows = await service_of(request).policies.act(name, body.rows(), options)
    if body.observations is None:
        return OneAction(name=policy.name, version=policy.version, **rows[0]._asdict())
    actions, probabilities, outside, unknown, states, restarted = map(list, zip(*rows, strict=True))
    return ManyActions(
        name=policy.name,
        version=policy.version,
        actions=actions,
        probabilities=probabilities,
        outside=outside,
        unknown=unknown,
        states=states,
        restarted=restarted,
    )
