"""The forms on a run's page that judge, promote and resume it."""

from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import ValidationError
from starlette.responses import Response

import offline_rl as orl
from offline_rl_api.app_state import service_of
from offline_rl_api.jobs.registered_runs import find_run
from offline_rl_api.pages.form_input import FormProblem, FormValues, idempotency_key
from offline_rl_api.pages.rendering import redirect
from offline_rl_api.pages.runs import render_run
from offline_rl_api.request_models import ComparisonRequest, Estimation, Promotion, Rollouts
from offline_rl_api.rest.runs import download_onnx

router = APIRouter()
_BODIES: dict[str, Any] = {
    "estimate": Estimation,
    "evaluate": Rollouts,
    "compare": ComparisonRequest,
    "promote": Promotion,
}


# Outside /v1, a policy that cannot be exported gets a page that says why.
router.get("/runs/{id}/policy.onnx")(download_onnx)


@router.post("/runs/{id}/resume")
def resume(request: Request, id: str) -> Response:
    return redirect(f"/runs/{service_of(request).queue.resume(id).id}")


@router.post("/runs/{id}/jobs/{action}")
def use_policy(
    request: Request, id: str, action: Literal["estimate", "evaluate", "compare", "promote"], values: FormValues
) -> Response:
    run = find_run(id)
    key = idempotency_key(values, id, action)
    try:
        service_of(request).queue.use_policy(id, _BODIES[action].model_validate(values), key)
    except (orl.OfflineRLError, ValidationError) as error:
        return render_run(request, run, action, values, FormProblem.of(error))
    return redirect(f"/runs/{id}")
