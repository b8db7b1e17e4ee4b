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


@contextmanager
def chromium():
    path = require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


class Console:
    def __init__(self, page, server):
        self.page, self.server = page, server
        # Uncaught errors, what the Content-Security-Policy blocked, and requests to another origin.
        self.errors = []
        page.on("pageerror", lambda error: error.name == "RpcError" or self.errors.append(error.stack))
        page.on("console", lambda line: "Policy" in line.text and self.errors.append(line.text))
        page.on("request", lambda request: self.server.http in request.url or self.errors.append(request.url))
        self.conversation = page.get_by_role("region", name="Conversation")
        self.texts = self.conversation.locator(".text")
        self.rows = page.get_by_role("treeitem")
        self.dialog = page.get_by_role("dialog")
        self.box = page.get_by_role("textbox", name="Message").first
        self.status = page.locator(".middle").get_by_role("status")
        self.notice = page.locator(".notice")

    def visit(self, page, **parameters):
        self.page.goto(f"{self.server.http}/#/{page}?{urlencode(parameters)}")

    def open(self, session_id):
        self.visit("session", id=session_id)
        expect(self.box).to_be_visible()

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

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
