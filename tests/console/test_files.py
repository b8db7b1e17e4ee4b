"""A run's diff, and the files of a rewind."""

import re
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from runcontrol_server.testing import Server
from tests.auth.support import token_of, write_callers
from tests.client.support import SHELL
from tests.harness import Api

MARKUP = "<img src=x onerror=document.title=1><b>"
ODD = r"\xff\x0a.bin"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspaces")
    with Server(SHELL, "--workspaces", str(folder), "--http", "127.0.0.1:0") as server:
        yield server
        assert not re.search("A call failed|Exception in ASGI", server.log), server.log


@pytest.fixture(scope="module")
def api(server):
    return Api(server.address)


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


def test_a_diff_is_only_for_those_who_may_read_the_session(tmp_path, session):
    callers = write_callers(tmp_path / "callers.toml", owner={"tenant": "a"}, rival={"tenant": "b"})
    options = "--workspaces", str(tmp_path / "folders"), "--auth-file", str(callers), "--http", "127.0.0.1:0"
    with Server(SHELL, *options) as server, httpx.Client(base_url=server.http, trust_env=False) as http:

        def post(url, caller, **body):
            headers = {"authorization": f"Bearer {token_of(caller)}"} if caller else {}
            return http.post(url, json=body, headers=headers)

        ids = {"sessionId": session, "runId": "first"}
        post("/runcontrol.v1.RunControl/ExecuteRun", "owner", start={**ids, "input": {"text": "echo x > a"}})
        assert post("/diff", "owner", **ids, path="a").json() == {"lines": ["@@ -0,0 +1,1 @@", "+x"]}
        assert [post("/diff", caller, **ids, path="a").status_code for caller in ("", "rival")] == [401, 404]
        for mistake in {"file": "a"}, {"path": 1}, {}:
            assert post("/diff", "owner", **ids, **mistake).status_code == 400
