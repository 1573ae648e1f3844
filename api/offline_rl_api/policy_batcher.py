"""Answers concurrent requests for actions together, with one lookup of the name and one forward pass."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool

import offline_rl as orl
from offline_rl import hosting

_LOADED_VERSIONS = 16
_MAX_BATCHED_ROWS = 64
"""A larger request is answered on its own, so that small ones do not queue behind it."""


class ActingOptions(NamedTuple):
    agent: str | None
    sample: bool | None
    explore: float


class Answers(NamedTuple):
    policy: orl.PromotedPolicy
    rows: list[Any]


@dataclass(frozen=True)
class _Waiting:
    rows: list[dict[str, Any]]
    options: ActingOptions
    future: "asyncio.Future[Answers]"


class PolicyBatcher:
    """The name is looked up after a request has arrived, so a promotion holds for every request that follows it."""

    def __init__(self, modules: Sequence[str]) -> None:
        allow = [module.partition(":")[0] for module in modules]
        self._load = lru_cache(_LOADED_VERSIONS)(partial(hosting.serve_policy, allow=allow))
        self._waiting: dict[str, list[_Waiting]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def act(self, reference: str, rows: list[dict[str, Any]], options: ActingOptions) -> Answers:
        request = _Waiting(rows, options, asyncio.get_running_loop().create_future())
        if len(rows) > _MAX_BATCHED_ROWS:
            (outcome,) = await run_in_threadpool(self._answer, reference, [request])
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        if reference not in self._waiting:
            self._waiting[reference] = []
            task = asyncio.create_task(self._answer_until_idle(reference))
            # The event loop keeps only a weak reference.
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._waiting[reference].append(request)
        return await request.future

    async def _answer_until_idle(self, reference: str) -> None:
        while batch := self._waiting[reference]:
            self._waiting[reference] = []
            try:
                outcomes = await run_in_threadpool(self._answer, reference, batch)
            except Exception as error:
                outcomes = [error] * len(batch)
            for request, outcome in zip(batch, outcomes, strict=True):
                if request.future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    request.future.set_exception(outcome)
                else:
                    request.future.set_result(outcome)
        del self._waiting[reference]

    def _answer(self, reference: str, batch: list[_Waiting]) -> list[Answers | Exception]:
        promoted = orl.find_policy(reference)
        alike = defaultdict(list)
        for request in batch:
            alike[request.options].append(request)
        outcomes: dict[int, Answers | Exception] = {}
        for requests in alike.values():
            outcomes |= dict(zip(map(id, requests), self._answer_alike(promoted, requests), strict=True))
        return [outcomes[id(request)] for request in batch]

    def _answer_alike(self, promoted: orl.PromotedPolicy, requests: list[_Waiting]) -> list[Answers | Exception]:
        try:
            served = self._load(promoted.path)
        except orl.InputError as error:
            # It is not the client's fault, and the server's folders are not its business.
            raise orl.OfflineRLError(str(error).replace(str(promoted.path), promoted.reference)) from error
        try:
            answers = iter(served.answer([row for request in requests for row in request.rows], *requests[0].options))
        except Exception as error:
            if len(requests) == 1:
                return [error]
            # One client's bad row must not fail another's request.
            return [outcome for request in requests for outcome in self._answer_alike(promoted, [request])]
        return [Answers(promoted, [next(answers) for _ in request.rows]) for request in requests]
