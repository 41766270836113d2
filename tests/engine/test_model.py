"""The engine does what a plain model does, whatever crashes or is lost between any two steps."""

from collections import Counter

import pytest

from queuemanager.engine import Command
from queuemanager.storage.postgres.lease import Lease
from queuemanager.storage.postgres.store import PostgresStore
from tests.engine.bugs import BUGS, steps_to_find
from tests.engine.run import simulate


def kinds_of(command):
    return {each for kind in command.__subclasses__() for each in {kind} | kinds_of(kind)}


def test_every_command_agrees_with_the_model():
    ran = sum(map(simulate, range(1, 11)), Counter())
    assert {each for each in kinds_of(Command) if not each.__abstractmethods__} == set(ran)


@pytest.mark.external
@pytest.mark.parametrize("seed", [1, 2])
def test_it_agrees_on_postgres_where_a_crash_loses_the_cache(postgres, seed):
    url, leases, loads = postgres.url(postgres.new_database()), {}, []

    def stores(file, name, crashed):
        if crashed:
            crashed.close()
            leases[name].release()
        leases[name] = lease = Lease(url, name, "here:1")
        assert lease.try_to_take()
        loads.append(PostgresStore.download(file.with_name(f"cache{len(loads)}.db"), lease))
        return loads[-1]

    simulate(seed, stores=stores)
    assert len(loads) > 2 * len(leases)


def test_a_lease_ends_in_time_after_its_extension_was_rolled_back():
    assert simulate(245)


def test_a_seed_replays_exactly():
    assert simulate(11, 1000) == simulate(11, 1000) != simulate(12, 1000)


@pytest.mark.external
@pytest.mark.parametrize("bug", BUGS)
def test_it_finds_a_bug_that_is_put_in(bug):
    assert steps_to_find(bug, range(1, 100))
