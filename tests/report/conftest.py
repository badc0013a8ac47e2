"""A real headless Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from harness.report import html
from harness.report.files import write_text

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="package")
def browser():
    binary = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    driver = shutil.which("chromedriver")
    if not binary or not driver:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "chromium and chromedriver are not both on PATH; .ci/browser installs them"
        )
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = [*FLAGS, "--no-sandbox"] if os.geteuid() == 0 else FLAGS
    for flag in flags:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def visible(self, selector):
        """The text of each match that a reader can see."""
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
            ".map(e => e.textContent.trim().replace(/\\s+/g, ' '))",
            selector,
        )

    def case(self, name):
        """The selector of a result."""
        titles = "[...document.querySelectorAll('.title > b')]"
        return "#" + self.run(f"return {titles}.find(b => b.textContent == arguments[0]).closest('.result').id", name)

    def press(self, *keys):
        webdriver.ActionChains(self.browser).send_keys(*keys).perform()

    def wait_until(self, script):
        WebDriverWait(self.browser, 20, 0.02).until(lambda _: self.run(f"return {script}"))

    def unfold(self):
        self.run("document.querySelectorAll('details').forEach(fold => fold.open = true)")

    def complaints(self):
        return [entry["message"] for entry in self.browser.get_log("browser")]


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report as a file. The test fails if the browser complains, as of a bad path or a blocked fetch."""
    page = Page(browser)

    def open_page(report, width=1200, scheme="light", anchor="", edit=lambda source: source):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.html"
        write_text(path, edit(html.render(report)))
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        browser.get(path.as_uri() + anchor)
        return page

    yield open_page
    assert page.complaints() == []
