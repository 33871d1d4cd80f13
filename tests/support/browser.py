"""Opens a page from a file in the system's Chromium, which is cut off from the network."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.support.servers import find_program

# Without these, Chromium calls its maker's servers as it starts.
_QUIET = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"),
)


@contextlib.contextmanager
def chromium():
    program = find_program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_QUIET) as browser,
    ):
        yield browser


@contextlib.contextmanager
def opened(browser, path, **options):
    """Afterwards, it asserts that the page asked for nothing, and said nothing on the console."""
    options = {"viewport": {"width": 1440, "height": 1000}} | options
    with browser.new_context(offline=True, **options) as context:
        page, complaints, requests = context.new_page(), [], []
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda complaint: complaints.append(str(complaint)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert (complaints, requests) == ([], [path.as_uri()])
