import re
from pathlib import Path

from tests.core.helpers import script


def test_the_guides_samples_run():
    guide = (Path(__file__).parents[2] / "docs" / "guide.md").read_text()
    samples = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    done = script("\n".join(samples))
    assert len(samples) > 5 and done.returncode == 0, done.stderr
