"""Shared by all tests."""

import os
import time

import pytest

PATIENCE = 60  # Seconds for anything that should take a moment.


def until(condition, what="the condition holds", seconds=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain until {what}"
        time.sleep(0.02)
    return value


def require(condition, reason):
    """Skips for users who lack something. In CI nothing may be lacking."""
    __tracebackhide__ = True  # The skip is reported at the test.
    if not condition:
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)
