"""Stands in for pbs_mom: runs an execjob_launch hook, and starts the job as OpenPBS 23.06 does.

usage: pbs_mom.py HOOK HOST EXEC_VNODE script SHELL
       pbs_mom.py HOOK HOST EXEC_VNODE executable PROGRAM [ARGUMENT]...
"""

import os
import runpy
import sys
from types import SimpleNamespace
from typing import Any
from xml.sax.saxutils import escape


class Resources:
    """PBS's list of a chunk's resources, which has no other method of a dict."""

    def __init__(self, settings: list[str]) -> None:
        self.amounts = dict(setting.split("=") for setting in settings)

    def keys(self) -> list[str]:
        return list(self.amounts)

    def __getitem__(self, name: str) -> int:
        return int(self.amounts[name])


def parse_chunks(exec_vnode: str) -> list[SimpleNamespace]:
    chunks = []
    for chunk in exec_vnode.split("+"):
        name, *settings = chunk.strip("()").split(":")
        chunks.append(SimpleNamespace(vnode_name=name, chunk_resources=Resources(settings)))
    return chunks


def as_hook_sees(value: str) -> str:
    """PBS writes each value as a line of a file, and the hook's Python trims the line."""
    return value.split("\n")[0].strip()


hook, host, exec_vnode, kind, *words = sys.argv[1:]
elements = [f"<jsdl-hpcpa:Argument>{escape(word)}</jsdl-hpcpa:Argument>" for word in words[1:]]
event = SimpleNamespace(
    progname=words[0],
    argv=[] if kind == "script" else [as_hook_sees(word) for word in words],
    env={**os.environ, "PBS_JOBID": "1.head", "PBS_TASKNUM": "1"},
    job=SimpleNamespace(
        argument_list=as_hook_sees("".join(elements)) or None,
        exec_vnode=SimpleNamespace(chunks=parse_chunks(exec_vnode)),
    ),
    accept=lambda: None,
)
module: Any = SimpleNamespace(event=lambda: event, get_local_nodename=lambda: host)
sys.modules["pbs"] = module
runpy.run_path(hook)

if kind == "script":
    event.argv = ["-" + os.path.basename(event.progname), *event.argv[1:]]
os.execve(event.progname, event.argv, event.env)
