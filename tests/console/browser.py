"""Real Chromium, and the console as its operator sees it."""

from contextlib import contextmanager
from urllib.parse import urlencode

from playwright.sync_api import expect, sync_playwright

from tests.harness import require

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]

# The console shows or drops these, and Chromium reports them all the same.
HANDLED = "RpcError", "AbortError"


@contextmanager
def chromium():
    path = require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


class Console:
    def __init__(self, page, url, token=""):
        self.page, self.url = page, url
        if token:
            page.add_init_script(f"sessionStorage['runcontrol.token'] ??= {token!r}")
        # The name of each RPC that the page has called.
        self.calls = []
        page.on("request", lambda sent: sent.method == "POST" and self.calls.append(sent.url.split("/")[-1]))
        # Uncaught errors, what the Content-Security-Policy blocked, and requests to another origin.
        self.errors = []
        page.on("pageerror", lambda error: error.name in HANDLED or self.errors.append(error.stack))
        page.on("console", lambda line: "Policy" in line.text and self.errors.append(line.text))
        page.on("request", lambda request: self.url in request.url or self.errors.append(request.url))
        self.conversation = page.get_by_role("region", name="Conversation")
        self.texts = self.conversation.locator(".text")
        self.rows = page.get_by_role("treeitem")
        self.dialog = page.get_by_role("dialog")
        self.box = page.get_by_role("textbox", name="Message").first
        self.status = page.locator(".middle").get_by_role("status")
        self.listed = page.locator(".results:not([inert]) tbody tr:visible")
        self.asks = page.get_by_role("region", name="Waiting for input")
        self.notice = page.locator(".notice")

    def visit(self, page, **parameters):
        self.page.goto(f"{self.url}/#/{page}?{urlencode(parameters)}")

    def open(self, session_id):
        self.visit("session", id=session_id)
        expect(self.conversation).to_be_visible()

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.box).to_have_value("")

    def act(self, title, action):
        """Selects a run in the ledger, and presses one of its buttons."""
        self.rows.filter(has_text=title).click()
        self.button(action, self.page.locator(".run.selected", has_text=title)).click()

    def confirm(self, action):
        self.button(action, self.dialog).click()
        expect(self.dialog).to_have_count(0)

    def sign_in(self, token):
        self.page.get_by_label("Token").fill(token)
        self.press("Enter")

    def called(self, *methods):
        return [call for call in self.calls if call in methods]

    def hold(self, method):
        """Keeps the page's calls of an RPC from the server. Gives a function that lets them go on."""
        held, released = [], []
        self.page.route(f"**/{method}", lambda route: route.continue_() if released else held.append(route))

        def release():
            released.append(True)
            for route in held:
                route.continue_()

        return release

    def hide(self, hidden):
        """Headless Chromium treats every tab as visible."""
        switch = """value => {
            Object.defineProperty(document, "hidden", {value, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }"""
        self.page.evaluate(switch, hidden)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
