"""Checks of pages in a browser."""


def assert_fits(page):
    """At a phone's width and a desktop's. The page stays at the desktop's."""
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, width
