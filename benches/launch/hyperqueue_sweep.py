"""Runs trivial tasks under HyperQueue, four at a time, and prints how many seconds that took.

Usage: hyperqueue_sweep.py COUNT

The time is from the submission to the end of the last task. It leaves out the start of Python, of
HyperQueue's server and of its worker, which a user would have running already.
"""

import sys
import tempfile
import time
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def program_job(count: int, end_file: Path) -> Job:
    """Returns `count` trivial tasks, followed by one that writes the time to `end_file`.

    HyperQueue's client looks for a job's end only once a second, which is too coarse a clock.
    """
    job = Job()
    tasks = [job.program(["/usr/bin/true", str(item)], stdout=None, stderr=None) for item in range(count)]
    job.program(["/usr/bin/date", "+%s.%N"], stdout=str(end_file), stderr=None, deps=tasks)
    return job


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, LocalCluster(directory, WorkerConfig(cores=4)) as cluster:
        end_file = Path(directory) / "end"
        client = cluster.client()
        # A small job first, so that the worker has connected before the clock starts.
        client.wait_for_jobs([client.submit(program_job(1, end_file))])
        job = program_job(int(sys.argv[1]), end_file)
        start = time.time()
        client.wait_for_jobs([client.submit(job)])
        print(float(end_file.read_text()) - start)


main()
