"""Makes docs/console.png: `python -m tests.console.screenshot`."""

from pathlib import Path

from playwright.sync_api import expect

from runcontrol_server.testing import Server
from tests.console.browser import Console, chromium
from tests.harness import ROOT, Api, answer

AGENT = f"{Path(__file__).with_name('support_desk.py')}:support"
SESSION = "ticket-4821"


def play(api):
    def say(text, **fields):
        return api.run(SESSION, text, user_id="customer-312", **fields).run

    say("My order A-20417 is late")
    say("Where are the parcels now?")
    replacement = say("Send a replacement lamp")
    other = say("Do you have it in black?")
    stopped = api.start(SESSION, "Any similar lamp in stock?", replace_run_id=other.run_id)
    stopped.until("text_delta")
    api.Cancel(session_id=SESSION)
    say("Three weeks is too long")
    asked = say("Just refund the lamp, please", replace_run_id=replacement.run_id)
    say("", resume=[answer(asked.interrupts[0], {"approved": True})])
    first_try = say("Email me the invoice")
    say("Can I have a receipt for that?", replace_run_id=first_try.run_id)
    claim = api.start(SESSION, "Can you claim it from the carrier?", labels={"channel": "web"})
    claim.until("tool_call")
    return claim


def main():
    with Server(AGENT, "--http", "127.0.0.1:0") as server, chromium() as browser:
        api = Api(server.address)
        claim = play(api)
        page = browser.new_page(viewport={"width": 1320, "height": 786}, reduced_motion="reduce")
        Console(page, server.http).open(SESSION)
        expect(page.get_by_text("search_policies")).to_be_visible()
        expect(page.locator(".run[aria-busy=true], .row .title:empty")).to_have_count(0)
        page.screenshot(path=ROOT / "docs" / "console.png")
        claim.call.cancel()


if __name__ == "__main__":
    main()
