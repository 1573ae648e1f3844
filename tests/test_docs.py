import re
import runpy
from pathlib import Path

import pytest
import yaml

import offline_rl as orl
from offline_rl import hosting

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("datasets/*.md")]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(text):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if text in page.read_text()], ids=lambda page: page.name
    )


@pages_with("```python")
def test_the_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(code_blocks(page, "python")))
    assert runpy.run_path("example.py")["orl"] is orl


@pages_with("```yaml")
def test_the_job_examples_are_valid(page):
    for block in code_blocks(page, "yaml"):
        without_user_code = re.sub(r'.*"my_\w+:.*\n', "", block)
        settings = yaml.safe_load(without_user_code)
        assert orl.Job(**{"dataset": "any", "algorithm": "bc"} | settings).model_fields_set >= settings.keys()


@pages_with("<!-- settings")
def test_the_tables_of_settings_are_current(page):
    refreshed = runpy.run_path(str(ROOT / "docs" / "settings_tables.py"))["refreshed"]
    assert refreshed(page.read_text()) == page.read_text(), "Run: python docs/settings_tables.py"


@pages_with("](")
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_python_reference_is_current_and_has_every_public_name():
    reference = runpy.run_path(str(ROOT / "docs" / "python_reference.py"))
    assert reference["page"]() == reference["PAGE"].read_text(), "Run: python docs/python_reference.py"
    assert {name for names in reference["PUBLIC"].values() for name in names} == {*orl.__all__, *hosting.__all__}
