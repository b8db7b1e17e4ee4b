"""A run's diff, and the files of a rewind."""

from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.client.support import SHELL
from tests.console.setups import token_for

MARKUP = "<img src=x onerror=document.title=1><b>"
ODD = r"\xff\x0a.bin"


# These tests need servers of their own, so in CI they share one.
pytestmark = pytest.mark.setups(usual=["jwt"])


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    return f"agent={SHELL}", "--workspaces", str(tmp_path_factory.mktemp("workspaces"))


@pytest.fixture
def deployment(deployments, setup, arguments):
    return deployments(setup, arguments)


def test_a_run_shows_its_diff_and_names_and_contents_stay_text(console, api, session):
    api.run(session, f"printf 'same\\nold\\n' > '{MARKUP}'; touch gone")
    steps = [
        f"printf 'same\\n{MARKUP}\u202e' > '{MARKUP}'",
        "rm gone; seq 200000 > large; ln -s /nowhere link",
        r"""printf '\0\377' > "$(printf '\377\n.bin')" """,
    ]
    api.run(session, "\n".join(steps))
    console.open(session)
    changed = console.page.get_by_role("group", name="Changed files").nth(1)
    expect(changed.locator(".path")).to_have_text([MARKUP, "gone", "large", "link", ODD])
    expect(changed.locator(".badge")).to_have_text(["changed", "removed", "added", "added", "added"])
    expect(changed.locator(".change")).to_contain_text("link to /nowhere")
    for summary in changed.locator("summary").all():
        summary.click()
    expect(changed.locator(".diff > *")).to_have_text(
        ["@@ -1,2 +1,2 @@", " same", "-old", rf"+{MARKUP}\u202e", r"\ No newline at end of file"]
    )
    reasons = ["No line has changed", "The file is over 512 KiB", "The file is binary"]
    expect(changed.locator("p")).to_contain_text(reasons)
    with console.page.expect_download() as saved:
        console.button("Save new").last.click()
    assert Path(saved.value.path()).read_bytes() == b"\0\xff"

    console.act("rm gone", "Rewind")
    previewed = console.dialog.get_by_role("group", name="Files")
    expect(previewed.locator(".path")).to_have_text([MARKUP, "gone", "large", "link", ODD])
    expect(previewed.locator(".badge")).to_have_text(["changed", "added", "removed", "removed", "removed"])
    expect(console.page.locator("b, img:not(.brand img)")).to_have_count(0)
    console.confirm("Rewind")
    assert [entry.path for entry in api.ListFiles(session_id=session).files] == [MARKUP, "gone"]


def test_many_changes_come_a_page_at_a_time(console, api, session):
    api.run(session, "touch $(seq 100 300)")
    console.open(session)
    paths = console.conversation.locator(".path")
    expect(paths).to_have_count(200)
    console.button("More files").click()
    expect(paths.last).to_have_text("300")
    expect(paths).to_have_count(201)


@pytest.mark.setups("jwt")
def test_a_diff_is_only_for_those_who_may_read_the_session(deployment, api, session):
    def post(token, **body):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        body = {"sessionId": session, "runId": "first", **body}
        return httpx.post(f"{deployment.http}/diff", json=body, headers=headers, trust_env=False, timeout=60)

    api.run(session, "echo x > a", run_id="first")
    assert post(deployment.token, path="a").json() == {"lines": ["@@ -0,0 +1,1 @@", "+x"]}
    assert [post(token, path="a").status_code for token in ("", token_for("rival", tenant="b"))] == [401, 404]
    for mistake in {"file": "a"}, {"path": 1}, {}:
        assert post(deployment.token, **mistake).status_code == 400
