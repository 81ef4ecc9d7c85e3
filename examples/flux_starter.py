"""A plugin for Flux's job frobnicator, which puts steprun-starter before each job's command."""

from typing import Any

from flux.job.frobnicator import FrobnicatorPlugin

STARTER = "/usr/bin/steprun-starter"


class Frobnicator(FrobnicatorPlugin):
    def frob(self, jobspec: Any, user: int, urgency: int, flags: int) -> None:
        for task in jobspec.tasks:
            task["command"] = [STARTER, *task["command"]]
