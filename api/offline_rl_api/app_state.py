"""The application state that all routes share."""

from dataclasses import dataclass

from starlette.requests import Request

from offline_rl_api.authentication import Sessions
from offline_rl_api.jobs.queue import JobQueue
from offline_rl_api.policy_batcher import PolicyBatcher
from offline_rl_api.settings import ServiceSettings


@dataclass(frozen=True)
class Service:
    settings: ServiceSettings
    queue: JobQueue
    sessions: Sessions | None
    policies: PolicyBatcher


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
