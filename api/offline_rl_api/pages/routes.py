"""Adds the pages, and the files that they load, to the application."""

from pathlib import Path

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from offline_rl import hosting
from offline_rl_api.pages import datasets, deleting, jobs, policies, registering, run_actions, runs, sign_in, training


def add_pages(app: FastAPI) -> None:
    for module in (datasets, registering, training, runs, run_actions, jobs, policies, deleting, sign_in):
        app.include_router(module.router, include_in_schema=False)
    app.mount("/static/reports", StaticFiles(directory=hosting.fragments.STATIC))
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
