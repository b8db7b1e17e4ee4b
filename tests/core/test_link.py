"""The worker's end of its socket, under thread switches that a real run meets only rarely."""

import socket
import time
from queue import SimpleQueue

from runcontrol_server.contract.storage import Record
from runcontrol_server.worker import link, wire


class Preempted(SimpleQueue):
    def put(self, item):
        super().put(item)
        time.sleep(0.1)


def test_a_report_is_not_stranded_when_the_sender_overtakes_the_agent(monkeypatch):
    monkeypatch.setattr(link, "SimpleQueue", Preempted)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(10)
        worker = link.Link(theirs, isolated=True)
        for data in b"first", b"second":
            worker.put(1, Record(data), "", 0, False)
            assert wire.reports_decoder.decode(ours.recv(100)[wire.LENGTH.size :]) == {1: [Record(data)]}
