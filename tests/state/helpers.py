"""Work to look at, and the command that looks."""

import json
import subprocess
import sys
import time

import mesh

HOSTILE = "[red]evil\x1b[2J\x07\nFORGED"


@mesh.remote
def echo(value=None):
    return value


@mesh.remote(num_cpus=0)
def sleeper():
    time.sleep(3600)


@mesh.remote
def say(*lines):
    for line in lines:
        print(line)


@mesh.remote
def fail(message="boom"):
    class OnlyTheWorkerHasThisError(Exception):
        pass

    raise OnlyTheWorkerHasThisError(message)


@mesh.remote(num_cpus=0)
class Speaker:
    def say(self, text, error=False):
        print(text, file=sys.stderr if error else sys.stdout)

    def call(self, function):
        return function(self)


def spawn(address, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "mesh", *map(str, arguments), "--address", address]
    return subprocess.Popen(command, text=True, **pipes)


def command(address, *arguments, code=0, typed=None):
    """Standard output, and standard error."""
    process = spawn(address, *arguments)
    output, errors = process.communicate(typed, timeout=120)
    assert process.returncode == code, output + errors
    return output, errors


def listed(address, *arguments):
    return json.loads(command(address, *arguments, "--json")[0])
