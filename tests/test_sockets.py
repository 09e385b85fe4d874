"""The sockets between the actors of one node."""

import os
import queue
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from raybp.cluster.sockets import Sockets
from raybp.runtime.shard import Envelope

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Envelopes go by Ray there")


def joined():
    inboxes = [queue.SimpleQueue() for _ in range(2)]
    ends = [Sockets(lambda envelope, _, inbox=inbox: inbox.put(envelope)) for inbox in inboxes]
    addresses = [end.listen() for end in ends]
    folders = [os.path.dirname(each) for each in addresses]
    assert [stat.S_IMODE(os.stat(each).st_mode) for each in folders] == [0o700] * 2
    for shard, end in enumerate(ends):
        end.connect({1 - shard: addresses[1 - shard]})
    for end in ends:
        end.accept()
    assert not any(map(os.path.exists, folders))
    return ends, inboxes


def test_arrays_of_any_form_cross_both_ways_at_once():
    (ends, inboxes), square = joined(), np.arange(12, dtype=np.int32).reshape(3, 4)
    arrays = np.arange(3e6), np.empty(0), square.T, square[:, 1], np.array(2.5), np.array([True, False])
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda s: ends[s].send(Envelope(7, "up", -3, s, 1 - s, arrays)), (0, 1)))
    for shard, inbox in enumerate(inboxes):
        heard = inbox.get(timeout=30)
        assert (heard.run, heard.phase, heard.round, heard.source) == (7, "up", -3, 1 - shard)
        for found, sent in zip(heard.arrays, arrays, strict=True):
            assert_array_equal(found, sent, strict=True)
        ends[shard].connect({})


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Only Linux binds threads to cores")
def test_the_reader_moves_to_the_core_of_the_thread_that_waits():
    (ends, _), cores = joined(), os.sched_getaffinity(0)

    def wait_on(core):
        os.sched_setaffinity(0, [core])
        ends[0].read_on_this_core()
        return os.sched_getaffinity(ends[0]._reader.native_id)

    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(wait_on, cores)) == [{core} for core in cores]
    for end in ends:
        end.connect({})


def test_an_envelope_without_a_socket_is_left_to_ray(tmp_path, monkeypatch):
    here, there = Sockets(print), Sockets(print)
    here.connect({1: there.listen(), 2: str(tmp_path / "nobody")})
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    assert there.listen() is None and not any(long.iterdir())  # This also drops the first connection.
    there.accept()
    assert not any(here.send(Envelope(0, "up", 0, 0, target, (np.ones(3),))) for target in (1, 1, 2, 3))
