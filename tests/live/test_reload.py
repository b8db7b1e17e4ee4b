from runcontrol_server.testing import Server
from tests.developing.test_reload import save
from tests.harness import Api, eventually
from tests.live.support import Call

AGENT = """
from runcontrol_server.agent import with_live

async def talk(live):
    async for frame in live:
        async with live.exchange(frame.text) as run:
            run.say("old")

@with_live(talk)
async def agent(run): ...
"""


def test_a_call_gets_reloaded_code_with_its_next_connection(tmp_path, session):
    save(file := tmp_path / "mine.py", AGENT)
    with Server(f"{file}:agent", "--reload") as server, Call(api := Api(server.address), session) as call:

        def reload(code):
            count = server.log.count("Reloaded")
            save(file, code)
            eventually(lambda: server.log.count("Reloaded") > count)

        def ask():
            call.send(text="Which?")
            text = call.until("text_delta").text
            call.until("run_ended")
            return text

        assert ask() == "old"
        reload(AGENT.replace("old", "new"))
        assert ask() == "old"
        api.Cancel(session_id=session)
        assert ask() == "new"
        reload(AGENT.replace("@with_live(talk)", ""))
        api.Cancel(session_id=session)
        assert call.refusal().reason == "AGENT_FAILED"
        assert "no longer hold a live call" in call.error.details()
