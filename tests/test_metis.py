"""Cuts and orders depend on the seed alone, whatever else draws from the C library's generator."""

import os
import sys
from functools import partial

import numpy as np
import pymetis
import pytest
from hard_models import patched
from numpy.testing import assert_array_equal

from raybp.errors import RunError
from raybp.graph import metis

COUNT = 600


def random_graph():
    joined = np.random.default_rng(0).random((COUNT, COUNT)) < 3 / COUNT
    joined = (joined | joined.T) & ~np.eye(COUNT, dtype=bool)
    return np.append(0, np.cumsum(joined.sum(axis=1))), np.nonzero(joined)[1].copy()


def parts():
    return metis.partition(*random_graph(), np.ones(COUNT, np.int64), None, 4, 7)


def order():
    return metis.nested_dissection(*random_graph(), 7)


@pytest.mark.parametrize("most", [0, 10**6])
@pytest.mark.parametrize("find", [parts, order])
def test_beside_ray_a_disturbed_run_does_not_count(find, most, monkeypatch):
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    expected, options, seeds = find(), pymetis.Options, iter(range(8, 99))
    monkeypatch.setattr(pymetis, "Options", lambda seed: options(seed=next(seeds)))
    assert not np.array_equal(find(), expected)
    monkeypatch.setitem(sys.modules, "ray", None)
    with patched(MOST_ENDS_CUT_TWICE=most):
        assert_array_equal(find(), expected)


def test_what_python_prints_as_it_starts_is_no_part_of_the_result(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    expected = order()
    (tmp_path / "sitecustomize.py").write_text("print('abc', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with patched(MOST_ENDS_CUT_TWICE=0):
        assert_array_equal(order(), expected)


def test_a_small_graph_needs_no_process(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(sys, "executable", os.devnull)
    assert np.bincount(parts()).tolist() == pytest.approx([COUNT / 4] * 4, abs=5)


@pytest.mark.parametrize(
    ("run", "cause"), [(partial(int, "x"), "ValueError: invalid literal"), (partial(os._exit, 9), "status 9")]
)
def test_a_failure_names_its_cause(run, cause):
    with pytest.raises(RunError, match=cause):
        metis._in_own_process(run, 1)
