"""The sign-in and sign-out routes, for a service that has a token."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request
from starlette.responses import Response

from offline_rl_api.app_state import service_of
from offline_rl_api.pages.rendering import redirect, render_page

router = APIRouter()


@router.get("/sign-in")
def sign_in_form(request: Request, to: str = "/") -> Response:
    if service_of(request).sessions is None:
        return redirect("/")
    return render_page(request, "sign_in.html", to=to, wrong=False)


@router.post("/sign-in")
def sign_in(request: Request, token: Annotated[str, Form()] = "", to: Annotated[str, Form()] = "/") -> Response:
    if (sessions := service_of(request).sessions) is None:
        return redirect("/")
    if not sessions.is_token(token):
        return render_page(request, "sign_in.html", 401, to=to, wrong=True)
    # Only local paths are accepted, so that this is no open redirect.
    response = redirect(to if re.fullmatch(r"/\w[\w@./?&=%+-]*", to) else "/")
    sessions.begin(request, response)
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    response = redirect("/sign-in")
    if (sessions := service_of(request).sessions) is not None:
        sessions.end(request, response)
    return response
