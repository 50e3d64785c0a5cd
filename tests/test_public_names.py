"""What public_names.txt lists is promised for ever."""

import ast
import subprocess
import sys
import tomllib

import pytest

from tests.public_names import LISTING, ROOT, public_modules

REGENERATE = "run `python -m tests.public_names`, and commit tests/public_names.txt"
PROMISE = f"""\
mesh promises that a program which uses its public names, commands and routes runs on every later
release. So nothing in tests/public_names.txt may go or be renamed, and no parameter may move,
become required or change its default. Keep the old spelling working beside the new one.
If all old uses do still work, as after adding an optional parameter at the end,
{REGENERATE}.
"""


def promises(path):
    return {line for line in path.read_text().splitlines() if line and not line.startswith("#")}


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    """From another process, as importing `mesh.as_ray` would change this one."""
    path = tmp_path_factory.mktemp("names") / "now.txt"
    subprocess.run([sys.executable, "-m", "tests.public_names", path], cwd=ROOT, check=True)
    return promises(path)


def test_every_promise_is_kept(offered):
    if broken := sorted(promises(LISTING) - offered):
        changes = [f"promised: {line}" for line in broken]
        changes += [f"     now: {line}" for line in sorted(offered - promises(LISTING))]
        pytest.fail("\n".join([PROMISE, *changes]), pytrace=False)


def test_nothing_becomes_public_by_accident(offered):
    if new := sorted(offered - promises(LISTING)):
        advice = f"These would be promised for ever. Make them private, or {REGENERATE}.\n"
        pytest.fail("\n".join([advice, *new]), pytrace=False)


def test_a_public_module_defines_only_what_it_exports_or_marks_private(offered):
    exported = {line.removeprefix("async ").removeprefix("class ") for line in offered}
    exported = {line.replace("(", " ").split()[0] for line in exported}
    defined = {f"{module}.{name}" for module in public_modules() for name in defined_in(module)}
    assert {path for path in defined - exported if "._" not in path} == set()


def defined_in(module):
    path = ROOT.joinpath(*module.split("."))
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    for statement in ast.parse(source.read_text()).body:
        match statement:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                if name != "TYPE_CHECKING":
                    yield name


def test_the_command_says_which_release_it_is():
    said = subprocess.check_output([sys.executable, "-m", "mesh", "--version"], text=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert said == f"mesh {project['version']}\n"
