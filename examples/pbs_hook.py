"""An execjob_launch hook for PBS, which puts steprun-starter before each job and task."""

from typing import Any

import pbs

STARTER = "/usr/bin/steprun-starter"

# False where PBS's cgroup hook picks each job's CPUs and GPUs.
PBS_ONLY_COUNTS = True


def count_here(job: Any, resource: str) -> int:
    """Over the job's chunks on this host, whose vnodes are named as it is, or as `host[0]`."""
    host = pbs.get_local_nodename().split(".")[0]
    chunks = job.exec_vnode.chunks
    here = (it for it in chunks if it.vnode_name.split("[")[0].split(".")[0] == host)
    # PBS gives no dict, and documents only keys().
    granted = (it.chunk_resources for it in here)
    return sum(int(it[name] or 0) for it in granted for name in list(it.keys()) if name == resource)


event = pbs.event()
first, *rest = event.argv
login = ["-l"] if first.startswith("-") else []
words = [STARTER, event.progname, *login, *rest]
event.progname = STARTER
event.argv = []
for word in words:
    event.argv.append(word)
for name, resource in [("STEPRUN_STARTER_CPUS", "ncpus"), ("STEPRUN_STARTER_GPUS", "ngpus")]:
    event.env[name] = str(count_here(event.job, resource)) if PBS_ONLY_COUNTS else ""
event.accept()
