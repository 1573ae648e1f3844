"""The pages that train, follow, judge and promote runs, in Chromium."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import offline_rl as orl
from support.browsing import assert_presentable, follow, press
from support.data import small_job
from support.pages import chart_data, drawn_titles
from support.service import TOKEN, Server


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("run-pages"), token=TOKEN).running() as running:
        yield running


def offers(name, seed=0, follows=0.5):
    """One-step decisions, in which the offer that matches the mood pays. The log follows it that often."""
    rng = np.random.default_rng(seed)
    mood = rng.normal(size=1200)
    matches = rng.random(1200) < follows
    action = np.where(matches, mood > 0, mood <= 0).astype(int)
    columns = {
        "obs": mood,
        "action": action,
        "reward": matches + rng.normal(0, 0.1, 1200),
        "complaints": rng.random(1200) < 0.1,
    }
    frame = pd.DataFrame(columns | {"action_prob": np.where(matches, follows, 1 - follows)})
    return orl.import_dataset(frame, name=name, episode_every="row", columns={"outcome": "complaints"})


def judged_run(name, dataset, algorithm):
    job = small_job(
        dataset, algorithm, 150, {"batch_size": 64}, evaluation={"holdout": 0.5, "estimates": {"fqe_updates": 20}}
    )
    return orl.train(job, name=name, out=f"elsewhere/{name}", progress=False)


@pytest.mark.slow
def test_runs_are_searched_sorted_filtered_and_compared(page, server):
    expect(page.locator("#runs")).to_contain_text("no runs yet")
    learner = {"name": "reward_model", "learning_rate": 0.02}
    good = judged_run("good", offers("offers"), learner)
    judged_run("clone", "offers", "bc")
    judged_run("apart", offers("others", 1, follows=0.9), learner)
    # They appear without a reload.
    links = page.locator("td.wraps:not(.wide) a")
    expect(links).to_have_text(["apart", "clone", "good"])
    gain = good.summary()["verdict"]["gain"]["value"]
    expect(page.locator("tr", has_text="good")).to_contain_text(re.compile(rf"better\s+\+{gain:.3g}"))
    assert_presentable(page, server, "runs")
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator("tr", has_text="good").locator("td.n").first).to_be_in_viewport(ratio=1)
    page.set_viewport_size({"width": 1280, "height": 800})

    follow(page, "Gain")
    expect(links.first).to_have_text("good")
    page.get_by_label("Search").fill("reward_")
    press(page, "Filter")
    expect(links).to_have_text(["good", "apart"])
    page.get_by_label("Search").fill("")
    page.get_by_label("Dataset").select_option("offers")
    press(page, "Filter")
    expect(links).to_have_text(["good", "clone"])

    # Updates keep ticks, typing and focus.
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_label("Search").fill("half typed")
    judged_run("late", "offers", "bc")
    expect(links).to_have_count(3)
    expect(page.get_by_label("Search")).to_be_focused()
    expect(page.get_by_label("Search")).to_have_value("half typed")
    press(page, "Compare the ticked runs")
    assert drawn_titles(page)
    assert_presentable(page, server, "comparison")
    page.locator(".report a[href^='/runs/']").first.click()
    expect(page.locator("h1")).to_have_text("good")
    follow(page, "offers@1")
    expect(page.locator("table.runs td.wraps:not(.wide) a")).to_have_text(["late", "clone", "good"])


@pytest.mark.slow
def test_a_run_is_edited_followed_through_a_restart_and_cancelled_while_it_is_judged(page, server):
    offers("followed")
    page.goto("/datasets/followed")
    expect(page.get_by_role("radio", checked=True)).to_have_value("auto")
    expect(page.get_by_label("Holdout")).to_have_value("0.2")
    offered = [radio.input_value() for radio in page.get_by_role("radio").all()]
    assert ("reward_model" in offered, "td3_bc" in offered) == (True, False)
    page.locator("[value=bc]").check()
    page.locator("[name=name]").fill("my run")
    page.locator("[name=seed]").fill("seven")
    press(page, "Train")
    expect(page.locator("[name=seed]")).to_have_attribute("aria-invalid", "true")
    assert_presentable(page, server, "train")
    page.locator("[name=seed]").fill("7")
    page.locator("[name=updates]").fill("100000000")
    page.get_by_text("More settings").click()
    page.locator("[name=settings]").fill("evaluation: {env: Nowhere-v0}\ntraining: {log_every: 100}")
    press(page, "Train")
    expect(page.locator("#run-error")).to_contain_text("Nowhere")
    assert_presentable(page, server, "failed-run")

    follow(page, "Edit and run again")
    expect(page.locator("[name=seed]")).to_have_value("7")
    expect(page.locator("[name=name]")).to_have_value("my run-2")
    expect(page.locator("[name=settings]")).to_have_value(re.compile("Nowhere-v0"))
    page.locator("[name=settings]").fill("training: {log_every: 100}")
    press(page, "Train")
    expect(page.locator(".phase")).to_have_text(re.compile(r"Training · [\d,]+ of 100,000,000 updates · about .* left"))
    curve = page.locator("#curves [data-chart]").first
    expect(curve.locator("canvas")).to_be_visible()
    assert_presentable(page, server, "running")
    points = len(chart_data(curve)["datasets"][0]["data"])
    page.set_viewport_size({"width": 1280, "height": 400})
    page.locator("#request summary").click()
    scroll, cancel = page.evaluate("scrollY"), page.get_by_role("button", name="Cancel").element_handle()
    expect(curve).not_to_have_attribute("data-chart", curve.get_attribute("data-chart"))
    assert len(chart_data(curve)["datasets"][0]["data"]) != points
    assert (page.evaluate("scrollY"), cancel.evaluate("button => button.isConnected")) == (scroll, True)
    assert scroll > 0
    expect(page.locator("#request pre")).to_be_visible()
    expect(page.locator("#request summary")).to_be_focused()

    server.kill()
    expect(page.locator("#away")).to_be_visible()
    server.restart()
    expect(page.locator("#away")).to_be_hidden()
    press(page, "Cancel")
    follow(page, "Edit and run again")
    page.locator("[name=updates]").fill("20")
    page.locator("[name=settings]").fill("evaluation: {estimates: {fqe_updates: 100000000, max_seconds: 100000}}")
    press(page, "Train")
    expect(page.locator(".phase")).to_contain_text(re.compile("Judging.* 20 of 20 updates"))
    press(page, "Cancel")
    expect(page.locator("#byline .pill")).to_have_text("cancelled")
    expect(page.locator("#poll")).to_have_count(0)
    assert_presentable(page, server, "cancelled-run")
    assert [run["status"] for run in orl.list_runs(dataset="followed")] == ["interrupted", "interrupted", "failed"]
    follow(page, "Jobs")
    assert_presentable(page, server, "jobs")


@pytest.mark.slow
def test_a_run_is_trained_evaluated_compared_promoted_and_downloaded(page, server):
    orl.promote(judged_run("old", offers("shop"), "bc"), name="shop", force=True)
    offers("shop-later", 2)
    page.goto("/datasets/shop")
    page.locator("[name=updates]").fill("150")
    page.locator("[name=name]").fill("new")
    page.get_by_text("More settings").click()
    page.locator("[name=settings]").fill("algorithm: {among: [reward_model]}")
    press(page, "Train")
    expect(page.locator("#report")).to_contain_text("Better than the log")
    assert drawn_titles(page)
    assert_presentable(page, server, "run")
    server.restart()

    page.get_by_text("Evaluate on another dataset").click()
    page.locator("#estimate [name=dataset]").fill("shop-latr")
    press(page, "Evaluate")
    expect(page.locator("#estimate .problem")).to_contain_text("Did you mean 'shop-later'")
    page.locator("#estimate [name=dataset]").fill("shop-later")
    press(page, "Evaluate")
    page.get_by_text("Compare with a promoted policy").click()
    page.locator("#compare [name=dataset]").fill("shop-later")
    expect(page.locator("#later-jobs .pill.better")).to_have_count(1)
    press(page, "Compare")
    expect(page.locator("#later-jobs")).to_contain_text("Comparison with shop@1 on shop-later@1")
    expect(page.locator("#later-jobs .pill.better")).to_have_count(2)
    page.get_by_text("Promote it").click()
    press(page, "Promote")
    expect(page.locator("#byline")).to_contain_text("promoted as shop@2")
    page.get_by_text("How to load it").click()
    assert_presentable(page, server, "judged-run")

    downloads = {}
    for name in ("Policy", "ONNX", "Report"):
        with page.expect_download(timeout=90_000) as download:
            follow(page, name)
        downloads[name] = Path(download.value.path())
    zipfile.ZipFile(downloads["Policy"]).extractall()
    names = {"observation": [1.5]}
    exec(page.locator("#loading pre").inner_text(), names)
    assert names["action"] == 1
    assert b"onnx" in downloads["ONNX"].read_bytes().lower()
    assert "offline-rl report" in downloads["Report"].read_text()

    follow(page, "Policies")
    assert_presentable(page, server, "policies")
    follow(page, "shop@2")
    expect(page.locator("td.wraps a[href^='/runs/']")).to_have_text(["new", "old"])
    assert_presentable(page, server, "policy")
    press(page, "Roll back to version 1")
    expect(page.locator(".byline")).to_contain_text("Version 1 answers")
