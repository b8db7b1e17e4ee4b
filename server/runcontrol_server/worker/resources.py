"""What the runs of one worker have in common."""

from dataclasses import dataclass

from runcontrol_server.agent import Agent
from runcontrol_server.worker import wire
from runcontrol_server.worker.activity import Surroundings
from runcontrol_server.worker.leftovers import LeftoverWatch
from runcontrol_server.worker.lessons import Lessons
from runcontrol_server.worker.link import Link
from runcontrol_server.worker.pasts import Pasts


@dataclass(frozen=True)
class Resources:
    config: wire.Config
    agents: dict[str, Agent]
    link: Link
    surroundings: Surroundings
    leftovers: LeftoverWatch
    lessons: Lessons
    pasts: Pasts
