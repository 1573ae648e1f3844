import pytest
from playwright.sync_api import expect

from support.databases import KINDS, new_database
from support.service import TOKEN

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module", params=KINDS)
def shared_database(request):
    return new_database(request.param)


@pytest.fixture
def server(shared_server, monkeypatch):
    """The test module's server. The library in this process is pointed at the same registry."""
    for name, value in shared_server.registry.items():
        monkeypatch.setenv(name, value)
    return shared_server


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
