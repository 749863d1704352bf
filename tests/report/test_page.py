import shutil

import numpy as np
import polars as pl
import pytest

import wearout
from tests.diagnosis.feeds import planted
from wearout.report.blocks import Chart, Mark, Section, Series, TableBlock
from wearout.report.page import page, render

MARKUP = '</script><b>bold</b><img src="data:," onerror="window.marked=1"> &amp; {{ 7 }}'


@pytest.fixture(scope="module")
def frame():
    feed = planted(lambda views, item: np.where(item % 7 == 3, 0.3, 0.9) ** views, users=2000)
    named = {name: pl.format("{} {}", pl.col(name), pl.lit(MARKUP)) for name in ("item_id", "category")}
    return feed.with_columns(**named, arm=pl.format("{} {}", pl.col("user_id") % 2, pl.lit(MARKUP)))


@pytest.fixture(scope="module")
def diagnosis(frame):
    return wearout.diagnose(frame)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (
        chromium := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens HTML offline, and fails the test on any console error or request."""
    context, problems = browser.new_context(offline=True), []

    def open_page(html, width=1280):
        path, tab = tmp_path / "report.html", context.new_page()
        path.write_text(html, encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        tab.goto(path.as_uri(), timeout=300_000)
        return tab

    context.set_default_timeout(300_000)
    yield open_page
    context.close()
    assert problems == []


def draw_all(tab):
    tab.evaluate("dispatchEvent(new Event('beforeprint'))")
    tab.wait_for_function(
        "[...document.querySelectorAll('.plot')].every((plot) => plot.querySelector('.trace'))"
    )


def test_the_first_screen_holds_the_answer_and_later_charts_wait(diagnosis, frame, opened):
    html = render(diagnosis, wearout.compare(frame, ["ctr", "logged"]).results, simulated=True)
    assert len(html.encode()) < 8_000_000
    tab = opened(html)
    tab.wait_for_selector("#section-0 .plot .trace")
    assert tab.inner_text("h1") == "Users tire of repeats." and "Simulated data" in tab.inner_text("header")
    assert tab.locator(".figures .panel").count() == 4 and tab.locator(".card").count() == 2
    assert tab.evaluate("document.querySelector('#section-0').getBoundingClientRect().bottom") <= 800
    assert tab.locator("[data-drawn]").count() < 5 < 15 < tab.locator(".chart").count()
    assert "needs a 'gender' column" in tab.inner_text("main")


def test_every_chart_draws_on_a_phone_and_markup_stays_text(diagnosis, opened):
    tab = opened(diagnosis.html(), width=375)
    draw_all(tab)
    assert tab.evaluate("document.documentElement.scrollWidth") == 375
    assert tab.locator("main b, main img").count() == 0 and tab.evaluate("window.marked") is None
    assert tab.locator("td", has_text="</script><b>bold</b>").count() > 5
    chart = tab.locator(".chart", has_text="largest categories")
    chart.locator("select").select_option("Heavy")
    assert "<b>bold</b>" in chart.locator("button").first.inner_text()
    lines = chart.locator(".js-line").count()
    chart.locator("button").first.click()
    assert chart.locator(".js-line").count() == lines - 1


def test_markup_stays_text_on_axes_and_in_hover_labels(opened):
    chart = Chart(
        MARKUP, MARKUP, [MARKUP], {"": [Series(MARKUP, [Mark(MARKUP, 0.5, detail=MARKUP)])]}, MARKUP
    )
    tab = opened(page(MARKUP, MARKUP, [Section(MARKUP, [chart, TableBlock(MARKUP, [MARKUP], [[MARKUP]])])]))
    draw_all(tab)
    tab.evaluate("Plotly.Fx.hover(document.querySelector('.plot'), [{curveNumber: 1, pointNumber: 0}])")
    for selector in (".xtitle", ".hovertext", "h2", "td"):
        assert MARKUP in tab.text_content(selector)


def test_long_labels_leave_room_for_bars_on_a_phone(opened):
    label = "Recent clicks on the same author (half-life 2 hours)"
    chart = Chart("", "", [label], {"": [Series("", [Mark(label, 0.5)])]}, kind="bars")
    tab = opened(page("", "", [Section("", [chart])]), width=375)
    assert tab.wait_for_selector(".bars .point path", state="attached")
    assert max(bar.bounding_box()["width"] for bar in tab.locator(".bars .point path").all()) > 110


def test_an_ab_test_draws_inside_a_notebook(frame, opened):
    result = wearout.abtest(frame)
    framed = opened(result._repr_html_()).frame_locator("iframe")
    framed.locator(".plot .trace").first.wait_for(state="attached")
    assert "<b>bold</b>" in framed.locator("h1").inner_text()


def test_long_names_do_not_swell_the_page(frame):
    long = frame.filter(pl.col("user_id") < 60).with_columns(
        category=pl.col("category").str.pad_end(20_000, "x")
    )
    assert "x" * 100 not in wearout.diagnose(long).html()
