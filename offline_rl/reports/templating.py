"""Renders the templates."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.runtime import Context
from markupsafe import Markup

from offline_rl.config.job_yaml import dump_job
from offline_rl.evaluation.off_policy.results import GAIN_TITLES, TITLES
from offline_rl.formatting import number, sentence
from offline_rl.reports.colours import LOG_COLOUR, POLICY_COLOUR
from offline_rl.reports.score_charts import UNITS
from offline_rl.reports.wording import message_html, short_paths

STATIC = Path(__file__).with_name("static")


def render_template(template: str, **values: Any) -> Markup:
    """A template that shows messages needs `word` among its values."""
    return Markup(_environment().get_template(template).render(values))


@jinja2.pass_context
def _message(context: Context, text: str) -> Markup:
    return message_html(text, context["word"])


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("offline_rl.reports"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "whole": "{:,}".format,
        "message": _message,
        "number": number,
        "percent": "{:.1%}".format,
        "sentence": sentence,
        "short_paths": short_paths,
        "yaml": dump_job,
    }
    environment.globals |= {
        "titles": TITLES,
        "gain_titles": GAIN_TITLES,
        "units": UNITS,
        "policy_and_log": {"the policy": POLICY_COLOUR, "the log": LOG_COLOUR},
    }
    return environment
