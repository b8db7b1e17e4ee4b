"""Workflows and tasks, which only ADK 2 has, imported at each of their stops."""

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.harness import YES, answer

# Each has a step in ADK, and the same here as a message or an answer.
STEPS = {
    "flow": [
        (("say", "a refund"), "a refund"),
        (("answer", "adk_request_input", {"result": 5}), 5),
        (("answer", "adk_request_input", {"confirmed": True}), YES),
        (("say", "another"), "another"),
    ],
    "desk": [
        (("say", text), text)
        for text in (
            'call errand {"request": "milk"}',
            "two litres",
            'call finish_task {"result": "bought"}',
            "thanks",
        )
    ],
}


@pytest.mark.parametrize("stop", [1, 2, 3])
@pytest.mark.parametrize("app", STEPS)
def test_it_goes_on_as_it_does_in_adk(app, stop, tenant, adk, provider, tmp_path):
    source, session = f"sqlite:///{tmp_path}/adk.db", f"{app}/ann/s"
    done, left = STEPS[app][:stop], STEPS[app][stop:]
    adk("talk", source, "ann", "s", [("begin", {}), *(step for step, _ in done)], app)
    tenant.take(source)
    provider.requests.clear()
    adk("talk", source, "ann", "s", [step for step, _ in left], app)
    expected = [request.body for request in provider.requests]
    provider.requests.clear()
    for step, given in left:
        waiting = tenant.session(session).open_interrupts
        input = {"text": given} if step[0] == "say" else {"resume": [answer(*waiting, given)]}
        tenant.run(session, agent=app, streaming=api.STREAMING_MESSAGES, **input)
    assert [request.body for request in provider.requests] == expected != []

    runs = tenant.runs(session)
    assert len(runs) == 4 and not any(run.HasField("failure") for run in runs)
    results = [each.tool_result for each in tenant.messages(session) if each.role == pb.ROLE_TOOL]
    assert [each.outcome for each in results] == [pb.TOOL_OUTCOME_SUCCEEDED]
