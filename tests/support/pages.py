"""Checks of pages in a browser."""


def assert_fits(page):
    """On a phone and on a desk, where the page is left."""
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, width
