import subprocess
import sys

import psutil

from tests.support import PATIENCE, until


def ended(client, name):
    until(lambda: client.get_job_status(name).is_terminal(), f"job {name} ends")
    return client.get_job_info(name)


def printed(client, name, text):
    until(lambda: text in client.get_job_logs(name), f"job {name} prints {text!r}")
    return client.get_job_logs(name)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def mesh_job(*words, **options):
    command = [sys.executable, "-m", "mesh", "job", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
