"""Ways to look at a run's page."""

import json
import os
import re
import shutil
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def runs_in(path):
    (data,) = re.findall('<script id="data" type="application/json">(.*?)</script>', path.read_text(encoding="utf-8"))
    return json.loads(data)["runs"]


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program or not find_spec("playwright"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Playwright, and Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@contextmanager
def opened(browser, path):
    """Fails if the page asks for anything but itself, or if the browser has any complaint."""
    requests, complaints = [], []
    with browser.new_context(offline=True, viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.goto(path.as_uri())
        assert complaints == []
        page.wait_for_selector("canvas")
        yield page
        assert page.evaluate("window.ran") is None
        assert page.locator("main :is(script, iframe, a, u, [onerror])").count() == 0
    assert complaints == []
    assert {url.partition("#")[0] for url in requests if not url.startswith("data:")} == {path.as_uri()}


def texts(scope, selector):
    """As JSON, which is the one way out of the browser for half of a surrogate pair."""
    return json.loads(scope.locator(selector).evaluate_all("all => JSON.stringify(all.map(one => one.textContent))"))


def plotted(page, title):
    """The steps, and then the values of each series, as the chart library holds them."""
    holder = page.locator("figure", has=page.get_by_text(title, exact=True)).first.locator(".plot")
    holder.locator("canvas").wait_for()
    return holder.evaluate("holder => plots.get(holder).plot.data")
