"""The page in a real browser."""

import csv
import io
import shutil
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import wearout
from benchmarks.serving_rig import wait_until
from tests.diagnosis.feeds import planted, tiring
from tests.report.generated import RandomResults
from wearout.metrics.intervals import Estimate
from wearout.report.blocks import Chart, Mark, Section, Series, TableBlock
from wearout.report.page import in_notebook, page, render
from wearout.report.wording import MINUS

MARKUP = '</script><b>bold</b><img src="data:," onerror="marked=1"> &amp;'
A4 = 703
"""The printable width of a page, in pixels."""


def wait_for(tab, condition):
    """Playwright's own `wait_for_function` polls with `eval`, which the page's security policy forbids."""
    wait_until(lambda: tab.evaluate(condition), seconds=30)


@pytest.fixture(scope="module")
def frame():
    return planted(tiring, users=600).with_columns(category=pl.format("{} {}", "category", pl.lit(MARKUP)))


@pytest.fixture(scope="module")
def diagnosed(frame):
    """The page for a real diagnosis, with all its raw charts."""
    return render(wearout.diagnose(frame), wearout.compare(frame, ["ctr", "logged"]).results, simulated=True)


@pytest.fixture(scope="module")
def generated():
    """The page for results with segments, a winning ranker and two rules, whose names are all markup."""
    results = RandomResults(1, MARKUP, centre=0.7, spread=0.03)
    return render(results.diagnosis(rules=2), results.comparison(Estimate(0.1, 0.05, 0.15)))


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
    context, problems = browser.new_context(offline=True, permissions=["clipboard-read"]), []

    def open_page(html, width=1280):
        path, tab = tmp_path / "report.html", context.new_page()
        path.write_text(html, encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
        tab.on("pageerror", lambda error: problems.append(error))
        own = path.as_uri()
        tab.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
        tab.goto(path.as_uri(), timeout=300_000)
        return tab

    context.set_default_timeout(60_000)
    yield open_page
    context.close()
    assert problems == []


def downloaded(tab, chart, label):
    with tab.expect_download() as download:
        chart.get_by_text(label, exact=True).click()
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


def test_the_first_screen_holds_the_decision_and_the_menu_moves_focus(diagnosed, opened):
    assert len(diagnosed.encode()) < 600_000
    tab = opened(diagnosed)
    tab.wait_for_selector("#summary .plot circle")
    assert tab.inner_text("h1") == "Users tire of repeats." and "Simulated data" in tab.inner_text("header")
    assert tab.locator(".figures .panel").count() == 4 and "What to do now" in tab.inner_text(
        "#summary .card"
    )
    assert tab.evaluate("document.querySelector('#summary').getBoundingClientRect().bottom") <= 800
    assert tab.locator(".chart").count() > 15

    tab.get_by_role("link", name="Appendix: raw analyses").press("Enter")
    assert tab.url.endswith("#appendix-raw-analyses")
    assert tab.evaluate("document.activeElement.id") == "appendix-raw-analyses"
    raw = tab.locator("#appendix-raw-analyses")
    assert raw.locator("h3 mark").all_inner_texts() == ["Raw"] * raw.locator(".chart").count()
    assert "needs a 'gender' column" in raw.inner_text()

    chart = raw.locator(".chart", has_text="largest categories")
    chart.locator("select").select_option("Heavy users")
    assert chart.locator("figcaption p").inner_text().startswith("For heavy users, the raw click rate")
    assert "<b>bold</b>" in chart.locator(".legend span").first.inner_text()


def test_print_has_every_chart_column_and_legend_colour(diagnosed, opened):
    tab = opened(diagnosed, width=A4)
    tab.emulate_media(media="print")
    wait_for(tab, "[...document.querySelectorAll('.plot')].every((p) => p.querySelector('circle'))")
    assert tab.locator("details:not([open])").count() == 0
    overflowing = """[...document.querySelectorAll('table, .plot svg')].filter((each) =>
        each.getBoundingClientRect().right > each.closest('.panel').getBoundingClientRect().right).length"""
    assert tab.evaluate(overflowing) == 0 and tab.evaluate("document.documentElement.scrollWidth") == A4
    keys = tab.locator(".chart", has_text="largest categories").locator(".legend span")
    colours = keys.evaluate_all("(keys) => keys.map((key) => getComputedStyle(key, '::before').color)")
    assert len(set(colours)) == len(colours) > 2


def test_on_a_phone_names_stay_text_and_the_policy_is_copied_whole(generated, opened):
    tab = opened(generated, width=375)
    assert tab.locator("#summary .copyable").bounding_box()["y"] < 760
    tab.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    wait_for(tab, "figures.every((figure) => figure.querySelector('svg'))")
    assert tab.evaluate("document.documentElement.scrollWidth") == 375
    assert tab.locator("main b, main img").count() == 0 and tab.evaluate("window.marked") is None
    assert tab.locator("td", has_text="</script><b>bold</b>").count() > 2

    def copied(selector):
        tab.locator(selector).get_by_text("Copy", exact=True).click()
        return tab.evaluate("navigator.clipboard.readText()")

    assert copied("#summary .card").strip() == "wearout serve model --policy policy.toml"
    policy = tomllib.loads(copied(".panel:has(> h3:text-is('policy.toml'))"))
    assert [rule["where"] for rule in policy["rule"]] == [{"surface": [MARKUP]}] * 2


def test_a_chart_keeps_text_as_text_breaks_at_gaps_and_can_be_saved(opened):
    formula, x = '=HYPERLINK("x","é")', [MARKUP, "1", "2", "3", "6-7"]
    marks = [Mark(label, 0.5, 0.4, 0.6, MARKUP) for label in x if label != "2"]
    chart = Chart("Gap", MARKUP, x, {"": [Series(formula, marks)]}, MARKUP, "a\x1bb", raw=True)
    tab = opened(page(MARKUP, MARKUP, [Section(MARKUP, [chart, TableBlock(MARKUP, [MARKUP], [[MARKUP]])])]))
    assert tab.get_attribute(".plot path", "d").count("M") == 2
    tab.locator(".plot circle").first.hover()
    assert "50% (40% to 60%)" in tab.inner_text(".tip") and tab.is_visible(".tip")
    for selector in (".plot svg", ".tip", "h2", "td"):
        assert MARKUP in tab.text_content(selector)

    name, content = downloaded(tab, tab.locator(".chart"), "CSV")
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    assert name == "gap.csv" and [row["label"] for row in rows] == [MARKUP, "1", "3", "6 to 7"]
    assert (rows[0]["series"], rows[0]["raw_value"], rows[0]["high"]) == (f"'{formula}", "0.5", "0.6")
    name, content = downloaded(tab, tab.locator(".chart"), "PNG")
    assert name == "gap.png" and content.startswith(b"\x89PNG") and len(content) > 20_000


def test_long_labels_leave_room_for_bars_on_a_phone(opened):
    label = "Recent clicks on the same author (half-life 2 hours)"
    chart = Chart("", "", [label], {"": [Series("", [Mark(label, 0.5)])]}, kind="bars")
    tab = opened(page("", "", [Section("", [chart])]), width=375)
    assert tab.locator(".bars polygon").bounding_box()["width"] > 110


@pytest.mark.parametrize(
    ("kind", "unit", "values"),
    [("lines", "share", (0.2, 0.6)), ("dots", "share", (-0.004, 0.011)), ("dots", "number", (0.661, 0.674))],
)
def test_marks_stand_where_the_axis_says(opened, kind, unit, values):
    marks = [Mark(x, y) for x, y in zip("ab", values, strict=True)]
    chart = Chart("", "", ["a", "b"], {"": [Series("", marks)]}, unit=unit, kind=kind, from_zero=False)
    tab = opened(page("", "", [Section("", [chart])]))
    tab.wait_for_selector(".plot circle")
    axis = "y" if kind == "lines" else "x"
    pixels = [float(each.get_attribute(f"c{axis}")) for each in tab.locator(".plot circle").all()]
    anchors = "(all) => all.map((text) => [text.textContent, text.transform.baseVal[0].matrix[%r]])"
    ticks = [
        (float(text.replace(MINUS, "-").rstrip("%")) / (100 if unit == "share" else 1), pixel)
        for text, pixel in tab.locator(".plot text").evaluate_all(anchors % {"x": "e", "y": "f"}[axis])
        if text not in ("", "a", "b")
    ]
    to_pixel = np.poly1d(np.polyfit(values, pixels, 1))
    assert len(ticks) >= 3 and all(abs(to_pixel(value) - pixel) < 0.1 for value, pixel in ticks)


@pytest.mark.parametrize("width", [375, 1280])
def test_no_label_leaves_its_chart_or_covers_another(diagnosed, generated, opened, width):
    faults = """(svg) => {
        const frame = svg.getBoundingClientRect(), texts = [...svg.querySelectorAll("text")];
        const boxes = new Map(texts.map((text) => [text, text.getBoundingClientRect()]));
        const leaves = (a) => a.left < frame.left - 1 || a.right > frame.right + 1
            || a.top < frame.top - 1 || a.bottom > frame.bottom + 1;
        const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
            && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
        const level = texts.filter((text) => !text.transform.baseVal[1].angle);
        const covers = (a) => level.includes(a)
            && level.some((b) => a !== b && overlap(boxes.get(a), boxes.get(b)));
        return texts.filter((text) => text.textContent && (leaves(boxes.get(text)) || covers(text)))
            .map((text) => text.textContent);
    }"""
    for html in (diagnosed, generated):
        tab = opened(html, width)
        tab.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        wait_for(tab, "figures.every((figure) => figure.querySelector('svg'))")
        assert tab.locator(".plot svg").evaluate_all(f"(all) => all.flatMap({faults})") == []


def test_the_menu_and_the_charts_work_inside_a_notebook(generated, opened):
    framed = opened(in_notebook(generated)).frame_locator("iframe")
    framed.get_by_role("link", name="What do we do now?").click()
    assert framed.locator("section:focus h2").inner_text() == "What do we do now?"
    chart = framed.locator("#what-do-we-do-now .plot").first
    chart.scroll_into_view_if_needed()
    chart.locator("circle").first.wait_for()


def test_long_names_do_not_swell_the_page(frame):
    long = frame.filter(pl.col("user_id") < 60).with_columns(
        category=pl.col("category").str.pad_end(20_000, "x")
    )
    assert "x" * 100 not in wearout.diagnose(long).html()
