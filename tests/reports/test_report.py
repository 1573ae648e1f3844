import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import offline_rl as orl
from offline_rl.sources.d4rl.catalogue import CATALOGUE
from offline_rl.storage.manifest import ReferenceScores
from support import lending, tabular
from support.data import dataset_of, episode, small_job
from support.environments import COME_AND_GO, COUNTDOWN
from support.pages import assert_fits, chart_data, chart_of, drawn_titles, hover, in_view_on_a_phone

MARKUP = "<img src=x onerror='document.title=1'>$x^$ {{ 7 * 7 }}"


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def edited_copy(run, name, record=None, last_lines=None):
    """A run's twin. `record` changes its run.json, and each of `last_lines` the last line of the file that it names."""
    folder = Path(shutil.copytree(run.path, name))
    if record:
        record(document := json.loads((folder / "run.json").read_text()))
        (folder / "run.json").write_text(json.dumps(document))
    for file, change in (last_lines or {}).items():
        *lines, last = map(json.loads, (folder / file).read_text().splitlines())
        change(last)
        (folder / file).write_text("".join(json.dumps(line) + "\n" for line in [*lines, last]))
    return orl.Run(folder)


def countdown_run(length, algorithm="bc", **settings):
    """The data's return is 3, and the policy's is `length`."""
    evaluation = {"env": COUNTDOWN, "env_args": {"length": length}, "episodes": 5, "every": 2}
    return orl.train(small_job(dataset_of(episode(range(4))), algorithm, evaluation=evaluation, **settings))


def test_a_report_leads_with_the_verdict_and_its_charts_show_values_on_hover(visit):
    page = visit(countdown_run(9, training={"log_every": 2}).path / "report.html")
    assert texts(page, "h2")[:2] == ["Result", "What the policy does differently from the log"]
    assert texts(page, ".verdict") == ["Better than the log: it gains 6 per episode, 6 to 6."]
    assert f"from 5 rollouts in {COUNTDOWN}, length=9." in page.inner_text(".basis")
    assert texts(page, ".differences li") == ["Its rollouts last 9 steps on average, and the log's episodes 3."]
    assert drawn_titles(page) == ["Return of an episode", "Return during training (dashed: the log)", "loss/policy"]
    assert hover(chart_of(page, "Return of an episode"), 29) == ["8.80 to 9.00", "the policy: 100%", "the log: 0%"]
    assert hover(chart_of(page, "Return during training (dashed: the log)"), 1) == ["update 4", "9 (9 to 9)"]
    assert page.locator("pre").is_hidden()
    page.get_by_text("The job, as YAML").click()
    assert "length: 9" in page.inner_text("pre")
    assert_fits(page)


def test_a_metric_with_one_point_is_a_number_and_no_curve(visit):
    run = orl.train(small_job(dataset_of(episode(range(4)))))
    page = visit(run.path / "report.html")
    assert page.locator("[data-chart]").count() == 0
    assert texts(page, "#single-values dt")[0] == "loss/policy"
    assert float(texts(page, "#single-values dd")[0]) == pytest.approx(run.metrics()[0]["loss/policy"], rel=0.01)


def test_notes_do_not_look_like_warnings(visit):
    run = orl.train(small_job(dataset_of(episode(range(4)))))
    run.record.warnings, run.record.dataset["warnings"] = ["It went wrong."], ["It has categories."]
    page = visit(orl.report(run, notes=["Trained on Monday."]))

    def background(text):
        return page.get_by_text(text).evaluate("element => getComputedStyle(element).backgroundColor")

    assert background("Trained on Monday.") == background("It has categories.") == "rgba(0, 0, 0, 0)"
    assert background("It went wrong.") == "rgb(255, 246, 224)"


def test_only_the_reports_own_scripts_run(page):
    path = orl.report_dataset(dataset_of(episode(range(4))))
    path.write_text(path.read_text().replace("<main>", "<main><script>window.intruder = true</script>"))
    page.goto(path.as_uri())
    assert page.evaluate("[typeof Chart, typeof intruder]") == ["function", "undefined"]


def test_an_earlier_releases_report_is_overwritten():
    page = Path("old.html")
    page.write_text(
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n<title>old</title>"
    )
    orl.report_dataset(dataset_of(episode(range(4))), out=page)
    assert "<title>data</title>" in page.read_text()


def test_runs_in_different_environments_have_verdicts_and_no_winner(visit):
    page = visit(orl.report(countdown_run(9), countdown_run(1, "marwil"), countdown_run(3, "cql")))
    assert texts(page, ".verdict") == [
        "bc: Better than the log: it gains 6 per episode, 6 to 6.",
        "cql: Unclear whether it is better than the log: it gains 0.0 per episode, 0.0 to 0.0; any difference is "
        "so small that even 100 times as many rollouts would hardly show it.",
        "marwil: Worse than the log: it loses 2 per episode, 2 to 2.",
    ]
    assert texts(page, ".winner") == ["None is called the winner."]
    assert {"Ranking (dashed: the log)", "loss/policy", "loss/td"} <= set(drawn_titles(page))
    assert_fits(page)


def test_a_comparison_goes_by_its_verdicts_and_links_to_its_winner(visit):
    evaluation = {"holdout": 0.5, "every": 0, "estimates": {"fqe_updates": 1}}
    run = orl.train(small_job(tabular.log(20, 0), evaluation=evaluation))

    def scored(name, gain, fqe, doubted=False, rank_by="auto"):
        def record(document):
            document["name"] = name
            document["job"]["algorithm"]["learning_rate"] = fqe
            document["job"]["evaluation"]["rank_by"] = rank_by

        def assessment(line):
            interval = {"value": gain, "low": gain - 1, "high": gain + 1}
            line["estimates"]["fqe"] |= {"value": fqe, "low": fqe - 1, "high": fqe + 1, "doubts": []}
            line["gains"] = {"fqe": line["gains"]["fqe"] | interval}
            if not doubted:
                line["verdict"] |= {"decision": "better" if gain > 0 else "worse", "gain": interval, "reasons": []}

        return edited_copy(run, f"{rank_by} runs/{name}#", record, {"assessments.jsonl": assessment})

    runs = [scored("wild", 50, 9, doubted=True), scored("poor", -2, 8), scored("good", 3, 1)]
    winners_page = orl.report(runs[2])
    page = visit(orl.report(*runs, out="pages/comparison.html"), winners_page)
    assert texts(page, ".winner") == ["good ranks first by gain per episode, with 3 against -2 for poor."]
    assert texts(page, "table.ranking .key") == ["good", "poor", "wild"]
    assert texts(page, "table.ranking .badge") == ["Better", "Worse", "Unclear"]
    assert texts(page, ".verdict")[0] == "good: Better than the log: it gains 3 per episode, 2 to 4."
    chart = chart_of(page, "Ranking (dashed: the log)")
    assert chart_data(chart)["titles"] == ["good", "poor", "wild"]
    assert hover(chart, 2) == ["wild", "50.0 (49.0 to 51.0), not to be trusted"]
    assert in_view_on_a_phone(page, "table.ranking tr:nth-child(2) td")[1:] == ["3 2 to 4", "Better"]
    page.click(".winner a")
    assert texts(page, "h1") == ["good: bc on log"]

    asked = [scored("poor", -2, 8, rank_by="fqe"), scored("good", 3, 1, rank_by="fqe")]
    assert texts(visit(orl.report(*asked)), ".winner")[0].startswith("poor ranks first by fitted Q evaluation")


def test_a_score_from_too_few_rollouts_does_not_outrank_one_with_a_verdict():
    run = countdown_run(3)

    def lucky(line):
        line |= {"episodes": 2, "returns": [8, 8], "mean_return": 8, "low": 8, "high": 8}

    other = edited_copy(run, "lucky", lambda record: record["job"].update(look_back=1), {"evaluations.jsonl": lucky})
    compared = json.loads(orl.report(other, run).with_suffix(".json").read_text())["comparison"]
    assert [(group["score"]["value"], group["doubted"]) for group in compared["groups"]] == [(3, False), (8, True)]
    assert compared["winner"] == str(run.path)


def test_each_of_many_jobs_has_its_own_colour_everywhere(visit):
    run = countdown_run(3)
    runs = [edited_copy(run, f"run{n}", lambda record, n=n: record["job"].update(look_back=n)) for n in range(14)]
    page = visit(orl.report(*runs))
    lines = chart_data(chart_of(page, "Return during training (dashed: the log)"))["datasets"]
    colours = [line["borderColor"] for line in lines]
    assert len(set(colours)) == 14
    assert chart_data(chart_of(page, "Ranking (dashed: the log)"))["datasets"][0]["borderColor"] == colours
    swatches = page.locator("table.ranking .swatch").evaluate_all("all => all.map(one => one.getAttribute('style'))")
    assert swatches == [f"background: {colour}" for colour in colours]


def test_a_phone_shows_each_outcome_with_its_limit(visit):
    run = lending.run_of(lending.bold, limits={"defaults": "log"})
    orl.estimate(run, lending.imported(lending.frame(600)), **lending.WITHOUT_MODELS)
    page = visit(run.path / "report.html")
    heads = in_view_on_a_phone(page, "table.outcomes th")
    assert heads == ["Outcome per episode", "The log", "The policy", "Limit"]


class WritesMarkup(orl.Callback):
    def on_episode_created(self, context):
        context.episode.tags[MARKUP] = MARKUP
        context.log(MARKUP, 1)


def test_markup_in_users_text_is_escaped(visit):
    page = visit(countdown_run(3, callbacks=[WritesMarkup]).path / "report.html")
    assert page.locator("table.tags td").first.inner_text() == MARKUP
    assert hover(chart_of(page, f"callback/{MARKUP}"), 1) == ["update 4", f"callback/{MARKUP}: 1"]
    assert page.locator("img[src=x]").count() == 0


def test_returns_are_shown_per_module_and_per_tag(visit):
    swept = countdown_run(3, callbacks=[{"type": "support.user_code:Sweep", "lengths": [2, 6]}])
    team = orl.train(small_job(orl.record(COME_AND_GO, name="team", episodes=2), evaluation={"env": COME_AND_GO}))
    page = visit(orl.report(swept, team))

    assert texts(page, "table.tags td:first-child") == texts(page, "table.tags b") == ["2", "6"]
    modules = zip(texts(page, "table.modules td:nth-child(2)"), texts(page, "table.modules b"), strict=True)
    assert dict(modules) == {"early, steady": "6", "late": "2"}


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
    assert drawn_titles(page) == titles
    assert f"tell a policy nothing: {MARKUP}" in page.locator(".note").last.inner_text()
    assert hover(chart_of(page, "do"), 0) == [MARKUP, "count: 1"]
    assert_fits(page)
    (coverage,) = json.loads(path.with_suffix(".json").read_text())["coverage"]
    assert coverage["action"] == [{"title": "do", "labels": [MARKUP, "go"], "counts": [1, 2]}]


def test_an_evaluation_under_other_conditions_is_listed_but_is_not_the_verdict(visit):
    run = countdown_run(9)
    orl.evaluate(run, max_steps=1, callbacks=[{"type": "support.user_code:Sweep", "lengths": [2]}], allow=["support"])
    page = visit(run.path / "report.html")
    assert "gains 6 per episode" in page.inner_text(".verdict")
    assert "cut off at 1 steps, with Sweep" in page.locator("table.evaluations").inner_text()
    assert texts(page, "table.tags td:first-child, table.tags b") == ["2", "1"]


def test_without_an_environment_the_verdict_is_an_estimate_and_says_whether_to_trust_it(visit):
    trusted, doubted = tabular.run_of(tabular.GOOD), tabular.run_of(tabular.GOOD)
    orl.estimate(trusted, tabular.log(600, 0), fqe_updates=50)
    orl.estimate(doubted, tabular.log(12, 0, probabilities=False), fqe_updates=5)
    page = visit(trusted.path / "report.html")
    verdict = " ".join(page.locator(".verdict").inner_text().split())
    assert re.match(r"Better than the log: it gains \S+ per episode, \S+ to \S+$", verdict)
    assert (page.locator("table.estimates td.n > b").count(), page.locator("table.gains td.n > b").count()) == (6, 3)
    choices, agreement = texts(page, ".differences li")
    assert re.match(r"For action it chooses “\d” more often \(\d+% of steps, against the log's \d+%\)", choices)
    assert f"in {1 - trusted.assessment.modules['default'].agreement:.0%} of the steps" in agreement
    titles = drawn_titles(page)
    assert (titles[0], {"reward", "Gain over the log", "Discounted return"} - set(titles)) == ("action", set())
    assert in_view_on_a_phone(page, "table.gains th") == ["Behind the verdict", "Gain per episode"]
    assert_fits(page)
    page = visit(doubted.path / "report.html")
    assert (
        "Unclear whether it is better than the log: there are only 12 episodes" in page.locator(".verdict").inner_text()
    )
    assert page.locator("table.estimates td.n > b").count() == 2
    assert re.match(r"Unavailable: importance .* robust estimator\. The log lacks", texts(page, ".unavailable")[-1])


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
    assert texts(page, "table.ranking .key") == ["bc (learning_rate=0.2)", "bc (learning_rate=0.1)"]
    assert texts(page, "table.ranking b") == ["7", "3"]
    assert texts(page, "table.ranking small")[0] == "seed 0: 5, seed 1: 6, seed 2: 8, seed 3: 9"
    assert texts(page, "table.ranking code")[0] == "algorithm.learning_rate=0.2"
    assert "that order is not certain" in page.inner_text("#report-result")
    assert page.locator(".winner a").evaluate("link => link.href") == (runs[-1].path / "report.html").as_uri()
    page = visit(orl.report(*runs[4:]))
    assert texts(page, ".winner") == ["bc has a mean return of 7 over 4 seeds."]
    assert_fits(page)


class PeaksEarly(orl.Callback):
    def on_episode_created(self, context):
        context.env.unwrapped.length = {2: 4, 4: 9, 5: 6}[context.updates]


def test_the_best_weights_are_kept_and_shown_apart_from_the_final_ones(visit):
    run = countdown_run(3, "cql", training={"log_every": 2}, callbacks=[PeaksEarly])
    assert [orl.load_policy(run.path / name).updates for name in ("policy", "best")] == [5, 4]
    page = visit(run.path / "report.html")
    assert page.locator("table.best td").all_inner_texts() == ["Final", "5", "6", "Best", "4", "9"]
    assert "Q against real returns" in page.locator("figcaption").all_inner_texts()
    assert run.evaluation.discounted_returns == {"default": pytest.approx((1 - 0.99**6) / 0.01)}


def test_a_rollout_is_animated_and_its_score_normalised(visit, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    dataset = orl.record("CartPole-v1", name="data", episodes=3)
    dataset.manifest.reference_scores = ReferenceScores(random=20, expert=220)
    (dataset.path / "manifest.json").write_text(dataset.manifest.model_dump_json())
    run = orl.train(small_job(dataset, evaluation={"episodes": 2, "animate": True}))
    assert run.summary()["normalised_score"]["value"] == pytest.approx((run.evaluation.mean_return - 20) / 2)
    page = visit(run.path / "report.html")
    assert "Normalised score" in texts(page, ".tiles dt")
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
    assert last.locator("td").all_inner_texts()[1:4] == ["best", "7", "3\n3 to 3"]


def test_rollouts_that_were_cut_short_are_not_compared_with_whole_episodes(visit):
    run = orl.train(small_job(dataset_of(episode(range(4))), evaluation={"env": COUNTDOWN, "max_steps": 2}))
    assert (
        "cut off at 2 steps, unlike the log's episodes"
        in visit(run.path / "report.html").locator(".verdict").inner_text()
    )
