import json
import re
import shutil

import pandas as pd
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import offline_rl as orl
from offline_rl.sources.d4rl.catalogue import CATALOGUE
from offline_rl.storage.manifest import ReferenceScores
from support import tabular
from support.data import dataset_of, episode, small_job
from support.environments import COME_AND_GO, COUNTDOWN
from support.pages import assert_fits

MARKUP = "<img src=x onerror='document.title=1'>$x^$ {{ 7 * 7 }}"


@pytest.fixture
def visit(browser):
    def open_page(path):
        page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        return page

    return open_page


def countdown_run(length, algorithm="bc", **settings):
    """The data's return is 3, and the policy's is `length`."""
    evaluation = {"env": COUNTDOWN, "env_args": {"length": length}, "episodes": 5, "every": 2}
    return orl.train(small_job(dataset_of(episode(range(4))), algorithm, evaluation=evaluation, **settings))


def test_a_comparison_needs_no_other_file_draws_every_chart_and_fits_the_window(visit):
    page = visit(orl.report(countdown_run(9), countdown_run(1, "marwil"), countdown_run(3, "cql")))
    verdicts = [" ".join(text.split()) for text in page.locator(".verdict").all_inner_texts()]
    assert verdicts == [
        "bc: Better than the log: it gains 6 per episode, 6 to 6.",
        "marwil: Worse than the log: it loses 2 per episode, 2 to 2.",
        "cql: Unclear whether it is better than the log: it gains 0.0 per episode, 0.0 to 0.0; any difference is "
        "so small that even 100 times as many rollouts would hardly show it.",
    ]
    assert f"scores 9 (9 to 9) in {COUNTDOWN}, length=9. The data has 3." in page.locator(".basis").first.inner_text()
    titles = set(page.locator("figcaption").all_inner_texts())
    assert titles >= {"Returns of the policy against the data's", "Return during training", "loss/policy", "loss/td"}
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert_fits(page)


class WritesMarkup(orl.Callback):
    def on_episode_created(self, context):
        context.episode.tags[MARKUP] = MARKUP
        context.log(MARKUP, 1)


def test_markup_in_users_text_is_escaped(visit):
    page = visit(countdown_run(3, callbacks=[WritesMarkup]).path / "report.html")
    assert page.locator("table.tags td").first.inner_text() == MARKUP
    assert f"callback/{MARKUP}" in page.locator("figcaption").all_inner_texts()
    assert page.locator("img[src=x]").count() == 0


def test_returns_are_shown_per_module_and_per_tag(visit):
    swept = countdown_run(3, callbacks=[{"type": "support.user_code:Sweep", "lengths": [2, 6]}])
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


def test_a_datasets_report_draws_its_episodes_coverage_and_warnings(visit):
    frame = pd.DataFrame(
        {"episode": [0, 0, 1], MARKUP: 7.0, "level": [1.5, 2.5, 9], "do": ["go", MARKUP, "go"], "reward": 1}
    )
    path = orl.report_dataset(orl.import_dataset(frame, name="log", columns={"obs": [MARKUP, "level"], "action": "do"}))
    page = visit(path)
    titles = ["Return", "Length in steps", "How trajectories end", "do", MARKUP, "level"]
    assert page.locator("figcaption").all_inner_texts() == titles
    assert f"tell a policy nothing: {MARKUP}" in page.locator(".warning").last.inner_text()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert_fits(page)
    (coverage,) = json.loads(path.with_suffix(".json").read_text())["coverage"]
    assert coverage["action"] == [{"title": "do", "labels": [MARKUP, "go"], "counts": [1, 2]}]


def test_an_evaluation_under_other_conditions_is_listed_but_is_not_the_verdict(visit):
    run = countdown_run(9)
    orl.evaluate(run, max_steps=1, callbacks=[{"type": "support.user_code:Sweep", "lengths": [2]}], allow=["support"])
    page = visit(run.path / "report.html")
    assert "scores 9 (9 to 9) in" in " ".join(page.locator(".basis").inner_text().split())
    assert "cut off at 1 steps, with Sweep" in page.locator("table.evaluations").inner_text()
    assert page.locator("table.tags td").all_inner_texts()[:2] == ["2", "1"]


def test_without_an_environment_the_verdict_is_an_estimate_and_says_whether_to_trust_it(visit):
    trusted, doubted = tabular.run_of(tabular.GOOD), tabular.run_of(tabular.GOOD)
    orl.estimate(trusted, tabular.log(600, 0), fqe_updates=50)
    orl.estimate(doubted, tabular.log(12, 0, probabilities=False), fqe_updates=5)
    page = visit(trusted.path / "report.html")
    verdict = " ".join(page.locator(".verdict").inner_text().split())
    assert re.match(r"bc: Better than the log: it gains \S+ per episode, \S+ to \S+$", verdict)
    assert page.locator("table.estimates tr").count() == 7
    assert page.locator("table.gains tr").count() == 4
    titles = page.locator("#behaviour figcaption").all_inner_texts()
    assert titles == ["action: the policy against the log", *(f"Stretch {n}, logged and replayed" for n in (1, 2, 3))]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert_fits(page)
    page = visit(doubted.path / "report.html")
    assert (
        "Unclear whether it is better than the log: there are only 12 episodes" in page.locator(".verdict").inner_text()
    )
    assert page.locator("table.estimates tr").count() == 3
    assert re.match(r"Unavailable: importance .* robust estimator\. The log lacks", page.inner_text(".unavailable"))


class SetsEpisodeLength(orl.Callback):
    def on_episode_created(self, context):
        context.env.unwrapped.length = self.length


def test_seeds_are_grouped_and_ranked_by_their_interquartile_mean(visit):
    dataset = dataset_of(episode(range(4)))
    callback = SetsEpisodeLength()
    runs = []
    for rate, lengths in ((0.1, [1, 2, 4, 90]), (0.2, [5, 6, 8, 9])):
        for seed, length in enumerate(lengths):
            callback.length = length
            settings = {"evaluation": {"env": COUNTDOWN, "episodes": 2}, "callbacks": [callback]}
            runs.append(
                orl.train(small_job(dataset, {"name": "bc", "learning_rate": rate}, 1, {"seed": seed}, **settings))
            )
    page = visit(orl.report(*runs))
    first, second = (row.locator("td").all_inner_texts() for row in page.locator("table.ranking tr").all()[1:])
    assert (first[:2], second[:2]) == (["bc (learning_rate=0.2)", "7"], ["bc (learning_rate=0.1)", "3"])
    assert (first[3].strip(), first[4]) == ("0: 5, 1: 6, 2: 8, 3: 9", "algorithm.learning_rate=0.2")
    assert "that order is not certain" in page.locator(".winner").inner_text()
    assert_fits(page)


class PeaksEarly(orl.Callback):
    def on_episode_created(self, context):
        context.env.unwrapped.length = {2: 4, 4: 9, 5: 6}[context.updates]


def test_the_best_weights_are_kept_and_shown_apart_from_the_final_ones(visit):
    run = countdown_run(3, "cql", callbacks=[PeaksEarly])
    assert [orl.load_policy(run.path / name).updates for name in ("policy", "best")] == [5, 4]
    page = visit(run.path / "report.html")
    assert page.locator("table.best td").all_inner_texts() == ["cql", "mean return", "6", "5", "9", "4"]
    assert "Q against real returns (dashed)" in page.locator("figcaption").all_inner_texts()
    assert run.evaluation.discounted_returns == {"default": pytest.approx((1 - 0.99**6) / 0.01)}


def test_a_rollout_is_animated_and_its_score_normalised(visit, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    dataset = orl.record("CartPole-v1", name="data", episodes=3)
    dataset.manifest.reference_scores = ReferenceScores(random=20, expert=220)
    (dataset.path / "manifest.json").write_text(dataset.manifest.model_dump_json())
    run = orl.train(small_job(dataset, evaluation={"episodes": 2, "animate": True}))
    assert run.summary()["normalised_score"]["value"] == pytest.approx((run.evaluation.mean_return - 20) / 2)
    page = visit(run.path / "report.html")
    assert "Its normalised score is" in page.locator(".basis").inner_text()
    assert page.evaluate("document.querySelector('img.rollout').naturalWidth") == 360
    assert Image.open(run.path / "rollout.gif").n_frames > 5
    for other in ({"max_steps": 400}, {"env": "CartPole-v0"}, {"env_args": {"sutton_barto_reward": True}}):
        assert orl.train(small_job(dataset, evaluation={"episodes": 2, **other})).summary()["normalised_score"] is None


def test_d4rls_adroit_scores_are_not_applied_to_gymnasiums_tasks_whose_rewards_differ():
    dataset = orl.record("CartPole-v1", name="data", episodes=3)
    dataset.manifest.reference_scores = CATALOGUE["pen-human-v1"].scores
    (dataset.path / "manifest.json").write_text(dataset.manifest.model_dump_json())
    summary = orl.train(small_job(dataset)).summary()
    assert (summary["evaluation"]["episodes"], summary["normalised_score"]) == (2, None)


def test_tensorboard_gets_the_metrics_once_also_after_a_resume():
    dataset = dataset_of(episode(range(4)))
    for updates in (4, 8):
        run = orl.train(
            small_job(dataset, "bc", updates, {"log_every": 2, "tensorboard": True}), out="run", resume=True
        )
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss/policy")
    assert [(event.step, event.value) for event in events] == [
        (row["update"], pytest.approx(row["loss/policy"])) for row in run.metrics()
    ]


def test_a_new_evaluation_of_the_best_weights_is_listed(visit):
    run = countdown_run(3, "cql", callbacks=[PeaksEarly])
    orl.evaluate(run, best=True, seed=7, allow=["support"])
    last = visit(run.path / "report.html").locator("table.evaluations tr").last
    assert last.locator("td").all_inner_texts()[1:4] == ["best", "7", "3"]


def test_rollouts_that_were_cut_short_are_not_compared_with_whole_episodes(visit):
    run = orl.train(small_job(dataset_of(episode(range(4))), evaluation={"env": COUNTDOWN, "max_steps": 2}))
    assert (
        "cut off at 2 steps, unlike the log's episodes"
        in visit(run.path / "report.html").locator(".verdict").inner_text()
    )
