import pytest


@pytest.fixture(scope="module")
def page(browser):
    return browser.new_page(offline=True)


@pytest.fixture
def visit(page):
    """Opens a file. The test fails if its page asks for anything else, breaks its security policy, or throws."""
    opened, requests, errors = set(), set(), []
    listeners = {
        "request": lambda request: request.url.startswith("data:") or requests.add(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: message.type == "error" and errors.append(message.text),
    }

    def open_page(path, *linked):
        opened.update(file.resolve().as_uri() for file in (path, *linked))
        page.set_viewport_size({"width": 1280, "height": 800})
        page.mouse.move(0, 0)
        page.goto(path.resolve().as_uri())
        return page

    for event, listener in listeners.items():
        page.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert (requests - opened, errors) == (set(), [])
