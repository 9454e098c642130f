import os
import time

from qgemm.runtime.workers import Failure, run_jobs


def behave(job):
    yield os.getpid()
    if job == "hang":
        time.sleep(600)
    elif job == "raise":
        raise KeyError("the cause")
    elif job == "die":
        os._exit(7)


def test_a_job_that_hangs_raises_or_dies_costs_only_itself():
    steps = {}
    for job, step in run_jobs(behave, ["first", "hang", "raise", "die"], processes=1, seconds=1):
        steps.setdefault(job, []).append(step)
    assert steps["first"] == steps["hang"][:1]  # a sound process serves again
    assert steps["hang"][1] == Failure("timed out after 1 s")
    assert steps["raise"][1].reason == "KeyError: 'the cause'"
    assert "in behave" in steps["raise"][1].traceback
    assert steps["die"][1] == Failure("its process ended with status 7")
    processes = {found[0] for found in steps.values()}
    assert len(processes) == 3
    assert not any(os.path.exists(f"/proc/{pid}") for pid in processes)
