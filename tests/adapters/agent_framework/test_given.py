import pytest

from runcontrol import user_message
from tests.harness import refused


@pytest.mark.parametrize("workflow", ["pipeline", "wrapped", "functional"])
def test_a_workflow_refuses_earlier_messages_by_name(talk_to, workflow):
    error = refused(talk_to(workflow).api.CreateSession, agent=workflow, messages=[user_message("one")])
    assert error.metadata["field"] == "messages"
