"""The Ray that `replicas=` starts by itself."""

import ipaddress
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import modeling
from tests.support.batch_jobs import LOADING, SAMPLING, undisturbed, wait_until, write_rows

pytestmark = pytest.mark.slow


def descendants(name=""):
    """The command lines of those of this process's descendants that have `name` in theirs."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if name in (command := " ".join(process.cmdline())):
                found[process] = command
    return found


def addresses(processes):
    for process in processes:
        with suppress(psutil.Error):
            for end in (end for socket in process.net_connections() for end in (socket.laddr, socket.raddr) if end):
                address = ipaddress.ip_address(end.ip)
                yield getattr(address, "ipv4_mapped", None) or address


def test_replicas_are_killed_at_random_times_and_ray_stays_on_loopback(llama, tmp_path):
    data, output, chance = write_rows(tmp_path / "data.jsonl", 1500), tmp_path / "out.jsonl", random.Random(0)
    expected, before = undisturbed(llama.folder, data), descendants()

    def disturb():
        wait_until(lambda: output.exists() and output.stat().st_size and len(descendants("ray::_Actor")) == 2)
        started = {process: command for process, command in descendants().items() if process not in before}
        seen = set(addresses(started))
        for replica in descendants("ray::_Actor"):
            time.sleep(chance.uniform(0, 0.3))
            replica.kill()
        return started, seen, output.stat().st_size

    with ThreadPoolExecutor(1) as thread, pytest.warns(UserWarning, match="A replica has died"):
        disturbed = thread.submit(disturb)
        modeling.batch(llama.folder, data, output, replicas=2, **SAMPLING, **LOADING)
    started, seen, size_when_both_were_dead = disturbed.result()
    assert size_when_both_were_dead < len(expected) and output.read_bytes() == expected
    assert seen and all(address.is_loopback for address in seen)
    assert not any("dashboard/dashboard.py" in command for command in started.values())
    wait_until(lambda: not descendants("ray::") and not descendants("raylet"), 30)
