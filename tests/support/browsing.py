"""Steps and checks on the service's pages."""

import os
import re

from support.pages import assert_fits

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}"


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def assert_presentable(page, server, picture):
    """It fits a phone, and shows no flag, pattern or path, even in what is folded away.

    To look at the pages, name a folder for their pictures in OFFLINE_RL_TEST_SCREENSHOTS.
    """
    text = page.locator("main").text_content()
    assert not re.findall(rf"\s--[a-z]+|\[A-Z|{server.folder.parent}\S*", text)
    assert page.locator("img[src=x]").count() == 0
    assert_fits(page)
    if folder := os.environ.get("OFFLINE_RL_TEST_SCREENSHOTS"):
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_timeout(200)
            page.screenshot(path=f"{folder}/{picture}-{width}.png", full_page=True)
