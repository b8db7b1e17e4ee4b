import httpx

from tests.auth.support import token_of, write_callers


def test_adks_api_is_no_way_for_a_caller_that_is_tied_to_a_user_to_give_history(serve_agents, tmp_path):
    callers = write_callers(tmp_path / "callers.toml", alice={"user_id": "alice"}, backend={})
    (tmp_path / "solo.py").write_text("from google.adk import Agent\n\nagent = Agent(name='solo')")
    options = "--auth-file", callers, "--http", "127.0.0.1:0"
    server = serve_agents(f"solo={tmp_path}/solo.py:agent", *options)
    said = {"author": "user", "invocationId": "i", "content": {"role": "user", "parts": [{"text": "hi"}]}}
    for name, status in ("alice", 403), ("backend", 200):
        response = httpx.post(
            f"{server.http}/apps/solo/users/alice/sessions",
            json={"events": [said]},
            headers={"authorization": f"Bearer {token_of(name)}"},
            trust_env=False,
            timeout=60,
        )
        assert response.status_code == status, response.text
