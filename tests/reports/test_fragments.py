"""Reports as parts of another page."""

import json
import math
import re
from pathlib import Path

import pandas as pd
import pytest
from markupsafe import Markup

import offline_rl as orl
from offline_rl.cures import cure
from offline_rl.reports.colours import palette
from offline_rl.reports.fragments import STATIC, curves_fragment, dataset_fragment, runs_fragment
from offline_rl.reports.wording import in_python, message_html
from support.data import dataset_of, episode, small_job
from support.environments import COUNTDOWN
from support.pages import chart_data, chart_of, drawn_titles, hover


@pytest.fixture
def host(visit):
    """A page that loads the static files, and then gets a fragment."""
    files = [STATIC / name for name in ("report.css", "chart.umd.min.js", "charts.js")]
    head = '<link rel="stylesheet" href="{}"><script src="{}"></script><script src="{}"></script>'
    Path("host.html").write_text(f"<!doctype html>{head.format(*map(Path.as_uri, files))}<main></main>")
    page = visit(Path("host.html"), *files)

    def show(fragment):
        page.evaluate("html => { document.querySelector('main').innerHTML = html }", str(fragment))
        return page

    return show


def rows(count):
    return [{"update": 10 * n, "updates_per_second": 90 + n, "loss/td": 1e-5 * n} for n in range(1, count + 1)]


def test_live_curves_are_drawn_updated_in_place_and_destroyed(host):
    page = host(curves_fragment(rows(1)))
    assert page.locator("[data-chart]").count() == 0
    host(curves_fragment(rows(3)))
    assert drawn_titles(page) == ["loss/td"]
    chart = chart_of(page, "loss/td")
    assert hover(chart, 1) == ["update 20", "loss/td: 0.00002"]

    later = curves_fragment([*rows(4), {"update": 50, "loss/td": math.inf, "loss/new": 1}])
    same_chart = chart.evaluate(
        """async (element, html) => {
            const chart = Chart.getChart(element.firstChild);
            const twin = new DOMParser().parseFromString(html, "text/html").getElementById(element.id);
            element.dataset.chart = twin.dataset.chart;
            await Promise.resolve();
            return Chart.getChart(element.firstChild) === chart && [chart.scales.x.max, Chart.animator.running(chart)];
        }""",
        str(later),
    )
    assert same_chart == [50, False]
    assert chart_data(chart)["datasets"][0]["data"][-2:] == [[40, 4e-5], [50, None]]

    page.get_by_text("More curves").click()
    assert drawn_titles(page) == ["loss/td", "updates_per_second"]
    assert hover(chart_of(page, "updates_per_second"), 1) == ["update 20", "updates_per_second: 92"]
    assert host("").evaluate("Object.keys(Chart.instances)") == []


def test_long_curves_are_thinned_and_the_most_telling_come_first():
    scores = [{"update": update, "q": 1, "evaluation/mean_return": 2} for update in (10, 20)]
    html = curves_fragment([*rows(5000), *scores])
    assert re.findall("<figcaption>(.*?)<", html) == ["Return during training", "loss/td", "q", "updates_per_second"]
    points = json.loads(re.findall("data-chart='(.*?)'", html)[1])["data"]["datasets"][0]["data"]
    assert (len(points) <= 501, points[0][0], points[-1][0]) == (True, 10, 50_000)


def test_a_comparison_takes_its_links_and_names_from_the_host_and_styles_nothing_else(host):
    dataset = dataset_of(episode(range(4)))
    runs = [orl.train(small_job(dataset, name, evaluation={"env": COUNTDOWN}), out=name) for name in ("bc", "cql")]
    runs[0].record.name = "mine"
    page = host(runs_fragment(runs, link=lambda run: f"/runs/{run.path.name}", name=lambda run: f"{run.name}-7"))
    links = page.locator("table.ranking a").evaluate_all("links => links.map(a => [a.text, a.getAttribute('href')])")
    assert links == [["mine-7", "/runs/bc"], ["cql", "/runs/cql"]]
    assert "cql-7" in page.inner_text("table.ranking")
    assert (page.locator("main > .report").count(), page.locator("main h1, main script").count()) == (1, 0)
    selectors = page.evaluate(
        """css => {
            const sheet = new CSSStyleSheet();
            sheet.replaceSync(css);
            return [...sheet.cssRules].flatMap(rule => rule.media ? [...rule.cssRules] : rule).map(r => r.selectorText);
        }""",
        (STATIC / "report.css").read_text(),
    )
    parts = [part for selector in selectors for part in re.sub(r"\(.*?\)", "", selector).split(", ")]
    assert {part.split()[0] for part in parts} == {".report"}


def test_cures_are_worded_for_python_or_as_the_host_asks():
    advice = f"Pass {cure(episode_length=25)}."
    dataset = dataset_of(episode(range(4)))
    content = json.loads(orl.report_dataset(dataset).with_suffix(".json").read_text())
    content["dataset"]["warnings"] = [advice]
    run = orl.train(small_job(dataset))
    run.record.warnings = [advice]

    def as_field(cure):
        return Markup("<u>{}</u>").format(*cure.options)

    for fragment, subject in ((dataset_fragment, content), (runs_fragment, [run])):
        assert "Pass <code>episode_length=25</code>." in fragment(subject)
        assert "Pass <u>episode_length</u>." in fragment(subject, word=as_field)


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("Cannot read /srv/logs/a.csv: it is gone.", "Cannot read a.csv: it is gone."),
        ("(file:///srv/logs/) and init=/srv/runs/first", "(logs) and init=first"),
        ("s3://bucket/logs/a.csv has 3/4 in km/h, on 1/2/2025", "s3://bucket/logs/a.csv has 3/4 in km/h, on 1/2/2025"),
        ("Pass `time_format='%d/%m/%Y'`.", "Pass <code>time_format=&#39;%d/%m/%Y&#39;</code>."),
        ("Pass --episode-every 1d.", "Pass <code>episode_every</code> 1d."),
        ("<b> and `<i>`", "&lt;b&gt; and <code>&lt;i&gt;</code>"),
    ],
)
def test_a_message_is_shown_without_paths_flags_or_markup(stored, shown):
    assert message_html(stored, in_python) == shown


def test_no_page_shows_a_path_of_the_machine_though_the_json_keeps_them(tmp_path):
    pd.DataFrame({"obs": [0.5, 1.5], "action": [0, 1], "reward": 1, "episode": 0}).to_csv("log.csv", index=False)
    named = orl.import_dataset("log.csv", name="log")
    first = orl.train(small_job(named), out="first")
    second = orl.train(small_job(str(named.path), init=first, evaluation={"episodes": 0}), out="second")
    pages = [orl.report(second), orl.report(first, second, notes=[f"{tmp_path}/third failed."])]
    pages.append(orl.report_dataset(named))
    for page, last_part in zip(pages, ["init: first", "third failed.", "<dd>log.csv<"], strict=True):
        body = page.read_text().partition("<main>")[2].partition("</main>")[0]
        assert (last_part in body, str(tmp_path) in body, re.findall(r"\s--[a-z]", body)) == (True, False, [])
        assert str(tmp_path) in page.with_suffix(".json").read_text()


def test_colours_never_repeat():
    assert len(set(palette(3000))) == 3000
