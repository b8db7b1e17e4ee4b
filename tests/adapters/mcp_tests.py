"""What holds in every framework for an agent that has the tools of `mcp_server.py`."""

import re

import psutil

from tests.conformance.script import script
from tests.conformance.talk import FAILED, call, lines, outcomes, results
from tests.harness import eventually


def pid_in(stream):
    return int(re.search(r"pid (\d+)", stream.of("tool_result")[0].result_json)[1])


class McpTests:
    """A framework's subclass names its `agent`."""

    def server_pid(self, talk):
        return pid_in(talk.run(script([call("pid")])))

    def shared_pid(self, talk_to):
        """Each worker has its own server, and the next session may be given another worker."""

        def pid_of_both():
            first, second = (self.server_pid(talk_to(self.agent)) for _ in range(2))
            return first == second and first

        return eventually(pid_of_both)

    def test_a_server_serves_later_sessions_and_is_started_again_if_it_dies(self, talk_to):
        first = self.shared_pid(talk_to)
        psutil.Process(first).kill()
        eventually(lambda: not psutil.pid_exists(first))
        assert self.shared_pid(talk_to) != first

    def test_a_result_that_is_an_error_is_a_failed_call(self, talk_to):
        assert outcomes(talk_to(self.agent).run(script([call("refuse")]))) == {"refuse": FAILED}

    def test_the_server_hears_of_a_cancel(self, talk_to, path):
        talk = talk_to(self.agent)
        talk.start(script([call("wait", path=path)]))
        eventually(lambda: lines(path) == ["waiting"])
        assert talk.cancel().stopped
        eventually(lambda: lines(path) == ["cancelled"])
        assert "may or may not" in results(talk.next_prompt())[0]
        assert self.server_pid(talk)
