"""The pages on datasets, and those that guard the rest, in Chromium."""

from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from playwright.sync_api import expect

import offline_rl as orl
from support.browsing import MARKUP, assert_presentable, follow, press
from support.data import dataset_of, episode, small_job
from support.pages import drawn_titles
from support.service import LOG, TOKEN, Server

PLANT_LOG = f"time,level,{MARKUP},valve,profit,site\n" + "".join(
    f"0{1 + row // 24}/02/2024 {row % 24:02}:00,{row % 7}.5,{row % 5}.25,{row % 2},{row % 3},north\n"
    for row in range(96)
)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("pages"), token=TOKEN).running() as running:
        yield running


@pytest.mark.slow
def test_a_log_is_mapped_previewed_cured_imported_and_imported_again(page, server):
    Path("Plant log.csv").write_text(PLANT_LOG)
    page.goto("/")
    assert_presentable(page, server, "no-datasets")
    follow(page, "Add a dataset")
    assert_presentable(page, server, "upload")
    page.locator("[name=file]").set_input_files("Plant log.csv")
    press(page, "Preview")
    expect(page.locator(".problem")).to_contain_text("Cannot tell which columns hold the obs")
    expect(page.locator("#roles tr", has_text="level")).to_contain_text("0.5 · 1.5 · 2.5")
    expect(page.get_by_label("Role of time")).to_have_value("time")
    assert_presentable(page, server, "roles")
    for column, role in {"level": "obs", MARKUP: "obs", "valve": "action", "profit": "cost"}.items():
        page.get_by_label(f"Role of {column}").select_option(role)
    press(page, "Preview again")

    # The field opens and is marked. Its advice works when it is pasted with quotes, as its buttons do.
    expect(page.locator(".problem")).to_contain_text("If the day comes first, set Time format to %d/%m/%Y %H:%M")
    expect(page.locator("[name=time_format][aria-invalid=true]")).to_be_visible()
    assert_presentable(page, server, "cure")
    page.locator("[name=time_format]").fill("'%d/%m/%Y %H:%M'")
    page.locator("[name=time_format]").press("Enter")
    press(page, "Set Episode every to 1d")
    expect(page.locator("#preview dd")).to_have_text(["4", "96", "-24.0"])
    expect(page.locator("#preview .notes")).to_contain_text("left out: site")
    assert_presentable(page, server, "preview")
    assert orl.list_datasets(search="Plant") == []
    press(page, "Import")
    expect(page.get_by_role("link", name="Open Plant-log@1")).to_be_visible()
    assert_presentable(page, server, "imported")
    follow(page, "Open Plant-log@1")
    expect(page.locator("#mapping .facts")).to_contain_text(f"obslevel, {MARKUP}actionvalvecostprofit")
    expect(page.locator("#mapping table")).to_contain_text("2.5, 2.25")
    expect(page.locator("figcaption", has_text=MARKUP)).to_be_visible()
    assert drawn_titles(page)
    assert_presentable(page, server, "dataset")

    # The mapping was wrong, and the upload is still there.
    server.restart()
    press(page, "Import again with other options")
    page.get_by_label("Role of profit").select_option("reward")
    press(page, "Import")
    follow(page, "Open Plant-log@2")
    expect(page.locator("#mapping .figures dd").last).to_have_text("24.0")
    follow(page, "Prune old versions")
    assert_presentable(page, server, "prune")
    press(page, "Delete the old versions")
    assert [version["version"] for version in orl.list_datasets(name="Plant-log")] == [2]
    assert len(list(server.home.glob("service/imported/*"))) == 1
    follow(page, "Delete")
    press(page, "Delete the dataset")
    expect(page.locator("h1")).to_have_text("Datasets")
    assert not list(server.home.glob("service/imported/*"))


def test_deleting_first_names_what_depends_on_it(page, server):
    dataset = dataset_of(episode([0, 1]), name="needed")
    first = orl.train(small_job(dataset), name=MARKUP, progress=False)
    orl.train(small_job(dataset, init=first, model={}), name="second", progress=False)
    orl.promote(first, name="live")
    page.goto("/datasets/needed")
    follow(page, "Delete")
    expect(page.locator("li")).to_have_text([f"The run {MARKUP}", "The run second", "The promoted policy live@1"])
    assert_presentable(page, server, "delete-dataset")
    follow(page, MARKUP)
    follow(page, "Delete")
    expect(page.locator("li")).to_have_text(["The run second", "The promoted policy live@1"])
    assert_presentable(page, server, "delete-run")
    assert first.path.exists()
    press(page, "Delete the run")
    expect(page.locator("td.wraps:not(.wide) a")).to_have_text(["second"])
    assert not first.path.exists()


def test_signing_out_ends_the_session_for_every_copy_of_its_cookie(page, server, browser):
    copied = browser.new_page(storage_state=page.context.storage_state())
    assert copied.goto(f"{server.url}/v1/runs").status == 200
    press(page, "Sign out")
    expect(page.locator("h1")).to_have_text("Sign in")
    assert_presentable(page, server, "sign-in")
    assert copied.goto(f"{server.url}/v1/runs").status == 401
    copied.close()


def test_a_form_that_is_sent_again_makes_a_job_only_if_it_has_changed(server):
    def send(name):
        response = server.post("/register", data={"form_key": "0" * 32, "name": name}, files={"file": ("log.csv", LOG)})
        return response.headers["location"]

    assert send("first") == send("first") != send("second")


def test_datasets_are_searched_and_paged(page, server):
    for number in range(52):
        dataset_of(episode([0, 1]), name=f"many-{number:02}")
    page.goto("/datasets")
    page.get_by_label("Part of a name").fill("many")
    page.get_by_role("button", name="Search").click()
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("td a")).to_have_text(["many-50", "many-51"])
    assert_presentable(page, server, "datasets")
    page.get_by_label("Part of a name").fill(MARKUP)
    page.get_by_role("button", name="Search").click()
    expect(page.locator("section .quiet")).to_contain_text(MARKUP)
    assert page.goto("/datasets/mny-01").status == 404
    expect(page.locator(".problem")).to_contain_text("Did you mean 'many-01'")
    assert_presentable(page, server, "error")


def test_a_page_of_another_origin_cannot_drive_it_even_when_signed_in(page, server):
    dataset_of(episode([0, 1]), name="target")
    before = server.all_items("/v1/jobs", 100)
    fields = {"form_key": "0" * 32, "dataset": "target", "algorithm": "bc", "updates": 1}
    inputs = "".join(f'<input name="{name}" value="{value}">' for name, value in fields.items())
    form = f'<form method="post" action="{server.url}/runs">{inputs}<button>Go</button></form>'
    Path("index.html").write_text(form)
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as other:
        Thread(target=other.serve_forever, daemon=True).start()
        foreign = page.context.browser.new_page(storage_state=page.context.storage_state())
        foreign.goto(f"http://127.0.0.1:{other.server_port}/")
        foreign.get_by_role("button").click()
        expect(foreign.locator(".problem")).to_contain_text("another site")
        other.shutdown()
    assert server.all_items("/v1/jobs", 100) == before
