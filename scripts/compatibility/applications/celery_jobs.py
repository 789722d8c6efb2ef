"""Checks Celery, with the server as broker and result backend: priorities, retries, delays, a chord and a crash.

The server crashes while one task runs and others are queued, but none is being delivered to the worker. Celery pops a
task from its list before it records the task as unacknowledged, so a crash between those steps loses it on any server.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import redis
from celery import Celery, chord

# The worker imports this file, and inherits the URL through the environment.
SERVER_URL = os.environ.setdefault("CELERY_JOBS_SERVER_URL", f"redis://127.0.0.1:{sys.argv[-1]}")
RESTART_MARKER_PATH = Path(f"restarted-{SERVER_URL.rpartition(':')[2]}")

app = Celery("celery_jobs", broker=SERVER_URL, backend=SERVER_URL)
app.conf.update(worker_prefetch_multiplier=1, result_backend_always_retry=True)
client = redis.Redis.from_url(SERVER_URL)


@app.task(name="record_number")
def record_number(number: int) -> int:
    with client.lock("lock", timeout=60):
        client.rpush("order", number)
    return number


@app.task(name="fail_twice", autoretry_for=(TimeoutError,), retry_kwargs={"countdown": 0.1})
def fail_twice() -> int:
    attempt = client.incr("attempts")
    if attempt < 3:
        raise TimeoutError
    return attempt


@app.task(name="get_time")
def get_time() -> float:
    return time.time()


@app.task(name="sum_numbers")
def sum_numbers(numbers: list[int]) -> int:
    return sum(numbers)


@app.task(name="wait_for_restart")
def wait_for_restart() -> str:
    client.rpush("running", "")
    while not RESTART_MARKER_PATH.exists():
        time.sleep(0.01)
    return "done"


def check_crash_recovery() -> None:
    running_result = wait_for_restart.delay()
    client.blpop(["running"])
    queued_results = [
        record_number.apply_async((number,), queue="later", priority=number % 10) for number in range(100)
    ]
    print("crash", flush=True)
    sys.stdin.readline()
    RESTART_MARKER_PATH.touch()
    assert running_result.get() == "done"
    # The worker replies once it has reconnected.
    while not app.control.add_consumer("later", reply=True, limit=1):
        pass
    assert [result.get() for result in queued_results] == list(range(100))


def main() -> None:
    RESTART_MARKER_PATH.unlink(missing_ok=True)
    # These are queued before the worker starts, so it sees all priorities at once. Zero is the highest.
    priorities = [9, 0, 6, 3] * 5
    prioritised_results = [record_number.apply_async((priority,), priority=priority) for priority in priorities]
    options = ["--concurrency=1", "--loglevel=critical", "--without-mingle", "--without-gossip"]
    command = [sys.executable, "-m", "celery", "--quiet", "--app=celery_jobs", "worker", *options]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr) as worker:
        try:
            assert [result.get() for result in prioritised_results] == priorities
            assert [int(priority) for priority in client.lrange("order", 0, -1)] == sorted(priorities)
            assert fail_twice.delay().get() == 3
            earliest_start_time = time.time() + 0.5
            assert get_time.apply_async(countdown=0.5).get() >= earliest_start_time
            assert chord([record_number.s(number) for number in range(10)])(sum_numbers.s()).get() == 45
            check_crash_recovery()
            assert [app.AsyncResult(result.id).get() for result in prioritised_results] == priorities
        finally:
            RESTART_MARKER_PATH.touch()
            worker.terminate()
    RESTART_MARKER_PATH.unlink()


if __name__ == "__main__":
    main()
