"""The Helm chart, rendered."""

import shutil
import subprocess
from pathlib import Path

import yaml

from tests.support import require

TOP = Path(__file__).parents[2]
CHART, VALUES = TOP / "deploy" / "chart", Path(__file__).with_name("values.yaml")


def helm(*arguments, **options):
    require(shutil.which("helm"), "needs helm, such as conda-forge's kubernetes-helm")
    return subprocess.run(["helm", *arguments], capture_output=True, text=True, **options)


def render(*flags):
    """The objects of a release named demo, by kind and name."""
    done = helm("template", "demo", CHART, "--values", VALUES, *flags)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}
