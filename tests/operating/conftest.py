import contextlib

import pytest

from tests.operating.machine import Machine


@pytest.fixture
def machine():
    with contextlib.closing(Machine()) as made:
        yield made


@pytest.fixture(scope="module")
def shared_machine():
    with contextlib.closing(Machine()) as made:
        yield made
