"""The pages of promoted policies."""

from fastapi import APIRouter, Request
from starlette.responses import Response

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.exceptions import Conflict
from offline_rl_api.pages.form_input import FormValues
from offline_rl_api.pages.rendering import redirect, render_page

router = APIRouter()


@router.get("/policies")
def policies_page(request: Request) -> Response:
    return _page(request, "policies.html", orl.list_policies())


@router.get("/policies/{name}")
def policy_page(request: Request, name: str) -> Response:
    return _page(request, "policy.html", orl.list_policies(name))


def _page(request: Request, template: str, policies: list[orl.PromotedPolicy]) -> Response:
    summaries = [policy.summary() for policy in policies]
    linked = [summary | {"run": hosting.run_with_id(summary.get("run_id", ""))} for summary in summaries]
    return render_page(request, template, policies=linked)


@router.post("/policies/{name}/rollback")
def roll_back(name: str, values: FormValues) -> Response:
    current = orl.find_policy(name)
    # A form that is sent twice must not go back two versions.
    if values.get("version") != str(current.version):
        raise Conflict(f"{name} has changed since that page was shown. It now means {current.reference}.")
    return redirect(f"/policies/{orl.rollback(name).name}")
