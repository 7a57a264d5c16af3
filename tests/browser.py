"""Debian's Chromium. A module that uses it has no async test: Playwright holds the event loop."""

import shutil

import pytest

MARKUP = '</script><img src=x onerror="document.title=1"><b>&amp;'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium")
    assert program, "Chromium is missing. `scripts/setup --tests` installs it."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """The test fails if a script throws, or if the page breaks its own security policy."""
    problems = []
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        opened = context.new_page()
        opened.on("pageerror", problems.append)
        opened.on("console", lambda m: "Security Policy" in m.text and problems.append(m.text))
        yield opened
        assert opened.locator("img[src=x]").count() == 0
    assert problems == []
