"""An execjob_launch hook for PBS, which puts steprun-starter before each job and task."""

import re
from typing import Any

import pbs

STARTER = "/usr/bin/steprun-starter"

# Set this to False if PBS's own cgroup hook picks each job's CPUs and GPUs.
PBS_ONLY_COUNTS = True


def short_host_name(name: str) -> str:
    """A host's vnodes are named as the host is, with or without its domain, or as `host[0]`."""
    return name.split("[")[0].split(".")[0].lower()


def total(chunks: list[Any], resource: str) -> int:
    count = 0
    for chunk in chunks:
        # PBS's list of resources is not a dict, and has no get().
        names = chunk.chunk_resources.keys()
        if resource in names:
            count += int(chunk.chunk_resources[resource] or 0)
    return count


def chunks_here(job: Any) -> list[Any]:
    host = short_host_name(pbs.get_local_nodename())
    return [chunk for chunk in job.exec_vnode.chunks if short_host_name(chunk.vnode_name) == host]


def has_altered_arguments(event: Any) -> bool:
    """PBS hands argv to a hook as trimmed lines, and runs the job with what is left of them."""
    arguments = str(event.job.argument_list or "")
    if event.env.get("PBS_TASKNUM") != "1" or not arguments:
        return False
    # The job's own list is XML, with an element for each argument. A line break cuts it short.
    is_whole = arguments.endswith("</jsdl-hpcpa:Argument>")
    return not is_whole or re.search(r"\n|>\s|\s<", arguments) is not None


def refusal(reason: str) -> list[str]:
    """A command that tells the user why. The text of event.reject() reaches only the node's log."""
    return ["/bin/sh", "-c", 'echo "steprun hook: error: $0" >&2; exit 125', reason]


def prepare(event: Any) -> list[str]:
    """Sets the starter's variables, and returns the command that PBS is to run."""
    if has_altered_arguments(event):
        return refusal(
            "PBS would alter an argument that has a line break or a space at either end;"
            " put the command in a script"
        )
    if PBS_ONLY_COUNTS:
        chunks = chunks_here(event.job)
        if not chunks:
            host = pbs.get_local_nodename()
            return refusal(f"none of the job's vnodes is named after this host, {host}")
        event.env["STEPRUN_STARTER_CPUS"] = str(total(chunks, "ncpus"))
        event.env["STEPRUN_STARTER_GPUS"] = str(total(chunks, "ngpus"))
    else:
        # Clear the starter's variables, since the user may have submitted the job with values of
        # their own.
        event.env["STEPRUN_STARTER_CPUS"] = ""
        event.env["STEPRUN_STARTER_GPUS"] = ""
    # For a script or an interactive job, progname is the user's shell and argv is empty. PBS then
    # starts the starter as a login shell, and the starter does the same for the user's shell.
    return [STARTER, event.progname, *list(event.argv)[1:]]


event = pbs.event()
command = prepare(event)
event.progname = command[0]
event.argv = []
for word in command:
    event.argv.append(word)
event.accept()
