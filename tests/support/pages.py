"""Checks of pages in a browser."""


def assert_fits(page):
    """At a phone's width and a desktop's. The page stays at the desktop's."""
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, width


def drawn_titles(page):
    """The titles of the charts in view, once each has some ink."""
    page.wait_for_function(
        """() => [...document.querySelectorAll("[data-chart]")].every(chart => {
            if (!chart.checkVisibility()) return true;
            const canvas = chart.querySelector("canvas");
            return canvas?.width > 100 && Math.abs(canvas.clientWidth - chart.clientWidth) <= 1
                && canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean);
        })""",
        timeout=10_000,
    )
    return page.locator("figcaption:visible").all_inner_texts()


def chart_of(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True)).locator("[data-chart]")


def chart_data(chart):
    """What Chart.js holds, as opposed to what the attribute says."""
    return chart.evaluate("chart => JSON.parse(JSON.stringify(Chart.getChart(chart.firstChild).config.data))")


def hover(chart, index):
    """Points at an element of the chart's first dataset, and returns the tooltip's lines."""
    position = chart.evaluate(
        "(chart, index) => Chart.getChart(chart.firstChild).getDatasetMeta(0).data[index].getCenterPoint()", index
    )
    chart.hover(position=position)
    tooltip = chart.page.wait_for_function(
        """chart => {
            const { opacity, title, body } = Chart.getChart(chart.firstChild).tooltip;
            return opacity && [...title, ...body.flatMap(part => part.lines)];
        }""",
        arg=chart.element_handle(),
        timeout=10_000,
    )
    return tooltip.json_value()


def in_view_on_a_phone(page, selector):
    """The texts of those table cells that show in full at 390 pixels, without scrolling sideways."""
    page.set_viewport_size({"width": 390, "height": 800})
    return page.locator(selector).evaluate_all(
        """elements => elements.filter(element => {
            const box = element.getBoundingClientRect();
            return box.width && box.right <= element.closest(".scroll").getBoundingClientRect().right + 1;
        }).map(element => element.innerText.trim().replace(/\\s+/g, " "))"""
    )
