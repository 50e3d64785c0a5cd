"""`mesh as-ray`: becomes the program, so that it runs exactly as it would have alone.

Importing this package has already put the redirect in the environment.
"""

import os
import shutil
import signal
import sys

_USAGE = """\
usage: mesh as-ray PROGRAM [ARGS]
       mesh as-ray -m MODULE [ARGS]
       mesh as-ray -c CODE [ARGS]

Runs a program written for Ray on mesh. PROGRAM is a Python file, or a command such as pytest."""


def main(argv: list[str]) -> int:
    """Replace this process with the program. Return an exit code only if that cannot be done."""
    if argv[:1] == ["--"]:
        argv = argv[1:]
    if argv[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    try:
        return _become(_command(argv))
    except (OSError, ValueError) as error:
        print(f"mesh as-ray: {error}", file=sys.stderr)
        return 2


def _command(argv: list[str]) -> list[str]:
    if not argv or argv in (["-m"], ["-c"]):
        raise ValueError(f"name the program to run.\n{_USAGE}")
    program = argv[0]
    if program == "-" or program.startswith(("-m", "-c")) or _is_for_python(program):
        return [sys.executable, *argv]
    if program.startswith("-"):
        raise ValueError(
            f"there is no option {program}. To give it to Python: mesh as-ray python {program} ..."
        )
    if os.path.isfile(program):
        return [os.path.abspath(program), *argv[1:]]
    # The commands installed beside mesh come first: their Python has mesh.
    found = shutil.which(program, path=os.path.dirname(sys.executable)) or shutil.which(program)
    if found is None:
        raise ValueError(f"{program!r} is neither a Python program nor a command on PATH.")
    return [found, *argv[1:]]


def _is_for_python(program: str) -> bool:
    if os.path.isdir(program):
        return os.path.exists(os.path.join(program, "__main__.py"))
    if not os.path.exists(program):
        return False
    if program.endswith(".py") or not os.access(program, os.X_OK):
        return True
    with open(program, "rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"#!"):
        return b"python" in first_line
    return not first_line.startswith((b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ"))


def _become(command: list[str]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    if sys.platform == "win32":  # Its exec returns to the shell at once.
        import subprocess

        return subprocess.call(command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)
