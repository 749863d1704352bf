"""How soon a report's first screen is painted, chart and all, in Chromium.

python benchmarks/report.py wearout-demo/report.html OTHER/report.html
"""

import shutil
import statistics
import sys
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

_RUNS = 5
# A frame's callbacks run before its paint, so the time is taken in the frame after the chart appears.
_TIMER = """window.painted = new Promise((resolve) => {
    const check = () => requestAnimationFrame(
        document.querySelector(".plot svg") ? () => resolve(performance.now()) : check);
    check();
})"""


def seconds_to_first_chart(browser: Browser, path: Path) -> float:
    """From the start of the navigation, in a new offline context, which has no cached code."""
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 800}) as context:
        tab = context.new_page()
        tab.add_init_script(_TIMER)
        tab.goto(path.resolve().as_uri())
        return tab.evaluate("window.painted") / 1000


def main(paths: list[Path]) -> None:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        runs = [[seconds_to_first_chart(browser, path) for path in paths] for _ in range(_RUNS)]
    for path, seconds in zip(paths, zip(*runs, strict=True), strict=True):
        size = path.stat().st_size / 1e6
        print(
            f"{path}: {size:.2f} MB, median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s"
        )


if __name__ == "__main__":
    main([Path(each) for each in sys.argv[1:]])
