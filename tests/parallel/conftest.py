import functools
from contextlib import closing

import pytest

from tests.support import families, stateful
from tests.support.ranks import Processes


@pytest.fixture(scope="session")
def two():
    with closing(Processes(2)) as processes:
        yield processes


@pytest.fixture(scope="session")
def four():
    with closing(Processes(4)) as processes:
        yield processes


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the tiny checkpoint of any family."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return (
            stateful.save_stateful(folder, name)
            if name in stateful.CONFIGS | stateful.HYBRIDS
            else families.make(name, folder)
        )

    return make
