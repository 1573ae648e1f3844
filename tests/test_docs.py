"""The manual builds, and its examples work. tests/test_guides.py runs the guides."""

import re
import runpy
import shlex
import subprocess
import sys
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import pytest
import typer
import yaml

import offline_rl as orl
from offline_rl import hosting
from offline_rl.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("datasets/*.md")]
GUIDES = list(ROOT.glob("docs/guide-*.md"))
REFERENCE = runpy.run_path(str(ROOT / "docs" / "python_reference.py"))


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(text, but=()):
    pages = [page for page in PAGES if page not in but and text in page.read_text()]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def commands_in(script):
    """The arguments of each call of offline-rl, up to the next pipe, redirection or other operator."""
    for line in script.replace("\\\n", " ").splitlines():
        if "offline-rl " not in line:
            continue
        lexer = shlex.shlex(re.sub(r" \d>", " >", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for _, group in groupby(lexer, key=lambda word: word.strip(lexer.punctuation_chars) == "" != word):
            words = list(group)
            while words and re.fullmatch(r"if|then|else|do|!|time|\w+=.*", words[0]):
                del words[0]
            if words and Path(words[0]).name == "offline-rl":
                yield words[1:]


def parse(arguments):
    """Raises what the command would for wrong usage, and runs nothing."""
    command, words = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands") and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    # --help and --version exit as soon as they are parsed.
    with suppress(typer.Exit):
        command.make_context("offline-rl", words)


def test_the_site_builds_in_strict_mode(tmp_path):
    site = tmp_path / "site"
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    assert "replay buffer" in (site / "search" / "search_index.json").read_text()
    for page in site.glob("*.html"):
        html = page.read_text()
        assert not re.findall(r'<(?:script|link|img)[^>]* (?:src|href)="(?:https?:)?//[^"]*', html), page.name
        # GitHub accepts a table or a list with no blank line above it, and MkDocs does not.
        assert not re.findall(r"^(?:\|---|- \S).*", re.sub(r"(?s)<pre.*?</pre>", "", html), re.MULTILINE), page.name
    reference = (site / "python.html").read_text()
    promised = [
        f"{name}.{member}".rstrip(".")
        for names in REFERENCE["PUBLIC"].values()
        for name, members in names.items()
        for member in ["", *members.split()]
    ]
    shown = set(re.findall(r'id="offline_rl\.(?:hosting\.)?([\w.]+)"', reference))
    assert shown == set(promised), "A member that a class inherits needs `inherited_members: true`."


@pytest.mark.slow
@pages_with("```python", but=GUIDES)
def test_the_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(code_blocks(page, "python")))
    assert runpy.run_path("example.py")["orl"] is orl


@pages_with("```yaml", but=GUIDES)
def test_the_job_examples_are_valid(page):
    for block in code_blocks(page, "yaml"):
        without_user_code = re.sub(r'.*"my_\w+:.*\n', "", block)
        settings = yaml.safe_load(without_user_code)
        assert orl.Job(**{"dataset": "any", "algorithm": "bc"} | settings).model_fields_set >= settings.keys()


@pages_with("```sh")
def test_the_commands_parse(page):
    for block in code_blocks(page, "sh"):
        for arguments in commands_in(block):
            parse(arguments)


def test_commands_are_found_in_a_script_and_a_wrong_one_is_noticed():
    script = (
        "cd offline-rl && A=1 offline-rl train \\\n --dataset 'a b' 2>log # why\nif offline-rl runs list | cat; then"
    )
    assert list(commands_in(script)) == [["train", "--dataset", "a b"], ["runs", "list"]]
    with pytest.raises(Exception, match="No such option"):
        parse(["train", "--data", "log"])


@pages_with("<!-- settings")
def test_the_tables_of_settings_are_current(page):
    refreshed = runpy.run_path(str(ROOT / "docs" / "settings_tables.py"))["refreshed"]
    assert refreshed(page.read_text()) == page.read_text(), "Run: python docs/settings_tables.py"


@pages_with("](")
def test_links_lead_somewhere_on_github(page):
    def prose(file):
        return re.sub(r"(?ms)^```.*?^```", "", file.read_text())

    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path


def test_the_python_reference_has_every_public_name_and_states_its_promise():
    listed = [name for names in REFERENCE["PUBLIC"].values() for name in names]
    assert sorted(listed) == sorted([*orl.__all__, *hosting.__all__])
    assert "keeps working in every later release" in REFERENCE["PAGE"].read_text()
    assert [name for name in listed if not REFERENCE["named"](name).__doc__] == []
