"""Reads what is public in Python from the `:::` entries of python.md, for the tests that hold it to its promise."""

import inspect
import re
from pathlib import Path

import yaml

import offline_rl as orl
from offline_rl import hosting

PAGE = Path(__file__).with_name("python.md")
_ENTRY = re.compile(r"^::: offline_rl\.(?:hosting\.)?(\w+)\n((?: {4}.*\n)*)", re.MULTILINE)
_INTERNAL_ARGUMENTS = {"self", "args", "kwargs"}


def _options_by_name(text):
    return {name: yaml.safe_load(block)["options"] if block else {} for name, block in _ENTRY.findall(text)}


def _public_members(text):
    return {name: " ".join(options.get("members", ())) for name, options in _options_by_name(text).items()}


_text = PAGE.read_text()
PUBLIC = {section.partition("\n")[0]: _public_members(section) for section in _text.split("\n## ")[1:]}
"""By heading: each name, with its public members."""
GIVEN_OUT = {name for name, options in _options_by_name(_text).items() if options.get("merge_init_into_class") is False}
"""The library makes these, so the page does not show their constructors, and those are not public."""


def named(name):
    return getattr(hosting if name in hosting.__all__ else orl, name)


def parameters(public):
    """None for what users do not call."""
    if (
        not callable(public)
        or public.__name__ in GIVEN_OUT
        or (inspect.isclass(public) and issubclass(public, Exception))
    ):
        return None
    return [
        parameter
        for parameter in inspect.signature(public).parameters.values()
        if parameter.name not in _INTERNAL_ARGUMENTS
    ]
