import json
import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import offline_rl as orl
from support.data import dataset_of, episode, small_job
from support.environments import COME_AND_GO, COUNTDOWN

MARKUP = "<img src=x onerror='document.title=1'>$x^$ {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    def open_page(path, width=1280):
        page, requests = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        return page

    return open_page


def countdown_run(length, algorithm="bc", **settings):
    """The data's return is 3, and the policy's is `length`."""
    evaluation = {"env": COUNTDOWN, "env_args": {"length": length}, "episodes": 5, "every": 2}
    return orl.train(small_job(dataset_of(episode(range(4))), algorithm, evaluation=evaluation, **settings))


@pytest.mark.parametrize("width", [1280, 360])
def test_a_comparison_needs_no_other_file_draws_every_chart_and_fits_the_window(visit, width):
    page = visit(orl.report(countdown_run(9), countdown_run(1, "marwil"), countdown_run(3, "cql")), width)
    verdicts = [" ".join(text.split()) for text in page.locator(".verdict").all_inner_texts()]
    assert verdicts == [
        f"bc scores 9 in {COUNTDOWN}, length=9, above the data's 3.",
        f"marwil scores 1 in {COUNTDOWN}, length=1, below the data's 3.",
        f"cql scores 3 in {COUNTDOWN}, length=3, not clearly different from the data's 3.",
    ]
    titles = set(page.locator("figcaption").all_inner_texts())
    assert titles >= {"Returns of the policy against the data's", "Return during training", "loss/policy", "loss/td"}
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


class WritesMarkup(orl.Callback):
    def on_episode_created(self, context):
        context.episode.tags[MARKUP] = MARKUP
        context.log(MARKUP, 1)


def test_users_text_stays_text(visit):
    page = visit(countdown_run(3, callbacks=[WritesMarkup]).path / "report.html")
    assert page.locator("table.tags td").first.inner_text() == MARKUP
    assert f"callback/{MARKUP}" in page.locator("figcaption").all_inner_texts()
    assert page.locator("img[src=x]").count() == 0


def test_returns_are_shown_per_module_and_per_tag(visit):
    swept = countdown_run(3, callbacks=[{"type": "support.own:Sweep", "lengths": [2, 6]}])
    team = orl.train(small_job(orl.record(COME_AND_GO, name="team", episodes=2), evaluation={"env": COME_AND_GO}))
    page = visit(orl.report(swept, team))

    def rows(table):
        return [row.locator("td").all_inner_texts()[:3] for row in page.locator(f"table.{table} tr").all()[1:]]

    assert rows("tags") == [["2", "2", "2 to 2"], ["6", "6", "6 to 6"]]
    assert sorted(row[1:] for row in rows("modules")) == [["early, steady", "6"], ["late", "2"]]


def test_a_run_without_an_environment_says_so_and_needs_no_dataset_to_report(home):
    run = orl.train(small_job(dataset_of(episode(range(4)))), out="run")
    shutil.rmtree(home)
    page = orl.report("run", out="elsewhere/page.html")
    assert "has not been tried in an environment" in page.read_text()
    (content,) = json.loads(page.with_suffix(".json").read_text())["runs"]
    assert content["curves"]["loss/policy"]["values"] == [run.metrics()[0]["loss/policy"]]
    assert content["dataset_returns"] == [3]


@pytest.mark.parametrize("width", [1280, 360])
def test_a_datasets_report_draws_its_episodes_coverage_and_warnings(visit, width):
    frame = pd.DataFrame(
        {"episode": [0, 0, 1], MARKUP: 7.0, "level": [1.5, 2.5, 9], "do": ["go", MARKUP, "go"], "reward": 1}
    )
    path = orl.report_dataset(orl.import_dataset(frame, name="log", columns={"obs": [MARKUP, "level"], "action": "do"}))
    page = visit(path, width)
    titles = ["Return", "Length in steps", "How trajectories end", "do", MARKUP, "level"]
    assert page.locator("figcaption").all_inner_texts() == titles
    assert f"tell a policy nothing: {MARKUP}" in page.locator(".warning").last.inner_text()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    (coverage,) = json.loads(path.with_suffix(".json").read_text())["coverage"]
    assert coverage["action"] == [{"title": "do", "labels": [MARKUP, "go"], "counts": [1, 2]}]


def test_an_evaluation_under_other_conditions_is_listed_but_is_not_the_verdict(visit):
    run = countdown_run(9)
    orl.evaluate(run, max_steps=1, callbacks=[{"type": "support.own:Sweep", "lengths": [2]}], allow=["support"])
    page = visit(run.path / "report.html")
    assert "scores 9 in" in " ".join(page.locator(".verdict").inner_text().split())
    assert "cut off at 1 steps, with Sweep" in page.locator("table.evaluations").inner_text()
    assert page.locator("table.tags td").all_inner_texts()[:2] == ["2", "1"]
