"""The pages, in Chromium."""

import re
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from playwright.sync_api import expect

from support.data import dataset_of, episode
from support.pages import assert_fits
from support.service import LOG, TOKEN, Server

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}"
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("pages"), token=TOKEN).running() as running:
        yield running


@pytest.fixture
def page(browser, server):
    """A signed-in page. It may send no request to another server, and no script may fail or be blocked."""
    page = browser.new_page(base_url=server.url)
    requested_urls, errors = [], []

    def record_blocked_content(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", record_blocked_content)
    page.goto("/runs")
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("h1")).to_have_text("Runs")
    yield page
    assert (errors, [url for url in requested_urls if not url.startswith((server.url, "data:"))]) == ([], [])
    page.close()


def test_from_a_file_to_a_compared_policy(page, server):
    Path("log.csv").write_text(LOG.replace("action,", f"{MARKUP},"))
    page.goto("/")
    page.get_by_role("link", name="Add a dataset").click()
    page.locator("[name=name]").fill("pumps")
    page.locator("[name=file]").set_input_files("log.csv")
    page.locator("[name=columns]").fill("acton=valve")
    page.get_by_role("button", name="Import").click()
    expect(page.locator(".error")).to_contain_text("Did you mean 'action'")
    assert_fits(page)

    page.locator("[name=columns]").fill("action=valve")
    page.get_by_role("button", name="Import").click()
    expect(page.locator(".error")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    page.get_by_role("link", name="Change the options").click()
    expect(page.locator(".error")).to_contain_text(MARKUP)
    expect(page.locator("[name=columns]")).to_have_value("action=valve")
    page.locator("[name=columns]").fill(f"action={MARKUP}")
    page.get_by_role("button", name="Import").click()
    page.get_by_role("link", name="Open pumps@1").click()
    expect(page.frame_locator("iframe").locator("figcaption", has_text=MARKUP)).to_be_visible()
    assert_fits(page)

    other = server.submit("/v1/runs", {"dataset": "pumps", "training": {"updates": 5}})
    page.get_by_label("Algorithm").select_option("bc")
    page.get_by_label("Updates").fill("100000000")
    page.get_by_label("Share held out").fill("0")
    page.get_by_role("button", name="Train").click()
    expect(page.locator(".count")).to_contain_text("of 100,000,000 updates")
    expect(page.locator(".count")).not_to_have_text(page.locator(".count").inner_text())
    page.get_by_role("button", name="Cancel").click()
    expect(page.frame_locator("iframe").locator(".warning").first).to_contain_text("interrupted")
    assert_fits(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the policy").click()
    assert re.fullmatch(r"policy-\w+\.zip", download.value.suggested_filename)

    server.wait_until_ended(other)
    page.get_by_role("link", name="Runs").click()
    expect(page.locator("table")).to_contain_text("auto")
    assert_fits(page)
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Compare").click()
    expect(page.frame_locator("iframe").locator("table.ranking tr")).to_have_count(3)
    assert_fits(page)


def test_a_form_that_is_sent_again_makes_a_job_only_if_it_has_changed(server):
    def send(name):
        response = server.post("/register", data={"form_key": "0" * 32, "name": name}, files={"file": ("log.csv", LOG)})
        return response.headers["location"]

    assert send("first") == send("first") != send("second")


def test_datasets_are_searched_and_paged(page):
    for number in range(52):
        dataset_of(episode([0, 1]), name=f"many-{number:02}")
    page.goto("/datasets")
    page.get_by_label("Part of a name").fill("many")
    page.get_by_role("button", name="Search").click()
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("td a")).to_have_text(["many-50", "many-51"])
    assert_fits(page)
    page.get_by_label("Part of a name").fill(MARKUP)
    page.get_by_role("button", name="Search").click()
    expect(page.locator("section .quiet")).to_contain_text(MARKUP)
    assert page.goto("/datasets/mny-01").status == 404
    expect(page.locator(".error")).to_contain_text("Did you mean 'many-01'")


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
        expect(foreign.locator(".error")).to_contain_text("another site")
        other.shutdown()
    assert server.all_items("/v1/jobs", 100) == before
