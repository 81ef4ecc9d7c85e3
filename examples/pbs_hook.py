"""An execjob_launch hook for PBS, which puts steprun-starter before each job and task."""

import re
from typing import Any

import pbs

STARTER = "/usr/bin/steprun-starter"

# False where PBS's cgroup hook picks each job's CPUs and GPUs.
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


def pass_counts(event: Any) -> None:
    """Tells the starter how many CPUs and GPUs the job has on this host."""
    host = short_host_name(pbs.get_local_nodename())
    chunks = event.job.exec_vnode.chunks
    here = [chunk for chunk in chunks if short_host_name(chunk.vnode_name) == host]
    if not here:
        event.reject(f"steprun: none of the job's vnodes is named after this host, {host}")
    event.env["STEPRUN_STARTER_CPUS"] = str(total(here, "ncpus"))
    event.env["STEPRUN_STARTER_GPUS"] = str(total(here, "ngpus"))


def check_arguments(event: Any) -> None:
    """PBS hands argv to a hook as trimmed lines, and runs the job with what is left of them."""
    is_first_task = event.env.get("PBS_TASKNUM") == "1"
    arguments = str(event.job.argument_list or "")
    if not is_first_task or not arguments:
        return
    # The job's own list is XML, with an element for each argument. A line break cuts it short.
    if not arguments.endswith("</jsdl-hpcpa:Argument>") or re.search(r"\n|>\s|\s<", arguments):
        event.reject(
            "steprun: PBS would alter an argument that has a line break or a space at either end;"
            " put the command in a script"
        )


def put_starter_first(event: Any) -> None:
    """For a script or an interactive job, progname is the user's shell and argv is empty.

    PBS then starts the starter as a login shell, and the starter does the same for that shell.
    """
    words = [STARTER, event.progname, *list(event.argv)[1:]]
    event.progname = STARTER
    event.argv = []
    for word in words:
        event.argv.append(word)


event = pbs.event()
check_arguments(event)
if PBS_ONLY_COUNTS:
    pass_counts(event)
else:
    # The job may have been submitted with these variables.
    event.env["STEPRUN_STARTER_CPUS"] = ""
    event.env["STEPRUN_STARTER_GPUS"] = ""
put_starter_first(event)
event.accept()
