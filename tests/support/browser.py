"""Looks at a report in Chromium."""

import shutil
import time
from pathlib import Path

HOSTILE = "</script><img src=x onerror='document.title=1'><!--<script> {{ 7 * 7 }} \u2028 \ud83d"
ALL_IN_VIEW_ARE_DRAWN = """() => [...document.querySelectorAll("#curves .plot")].every(
    (node) => node.plot?.document.is_idle || node.getBoundingClientRect().top > innerHeight)"""


def browse(path, look):
    """Opens a file in Chromium. The page must raise no error and ask for nothing."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        assert shutil.which("chromium"), "install chromium"
        page, trouble = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))
        start = time.monotonic()
        page.goto(Path(path).absolute().as_uri())
        page.wait_for_function(ALL_IN_VIEW_ARE_DRAWN)
        print(f"{Path(path).stat().st_size / 1e6:.1f} MB, opened in {time.monotonic() - start:.2f} s")
        look(page)
        assert not trouble


def marks(page, chart, kind, column):
    """What each of a chart's marks of this kind draws."""
    script = """(node, [kind, column]) => node.plot.renderers.filter((own) => own.glyph.type === kind)
        .map((own) => Array.from(own.data_source.data[column]))"""
    return page.locator(chart).first.evaluate(script, [kind, column])
