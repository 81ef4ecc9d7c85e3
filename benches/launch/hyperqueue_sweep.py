"""Runs trivial tasks under HyperQueue, four at a time, and prints how many seconds that took.

Usage: hyperqueue_sweep.py COUNT

The time is from the submission to the end of the last task. It leaves out the start of Python, of
HyperQueue's server and of its worker, which a user would have running already.
"""

import sys
import tempfile
import time

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def program_job(count: int) -> Job:
    job = Job()
    for item in range(count):
        job.program(["/usr/bin/true", str(item)], stdout=None, stderr=None)
    return job


def main() -> None:
    job = program_job(int(sys.argv[1]))
    with tempfile.TemporaryDirectory() as directory, LocalCluster(directory, WorkerConfig(cores=4)) as cluster:
        client = cluster.client()
        # One task first, so that the worker has connected before the clock starts.
        client.wait_for_jobs([client.submit(program_job(1))])
        start = time.monotonic()
        client.wait_for_jobs([client.submit(job)])
        print(time.monotonic() - start)


main()
