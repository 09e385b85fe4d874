"""Every example runs, and says what it is there to show."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *map(str, arguments)], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def numbers(pattern, text):
    return [float(each) for each in re.findall(pattern, text)]


def test_diagnosis():
    chances = numbers(r"P\(flu\) = (\S+)", run("diagnosis.py"))
    assert chances[0] == 0.12 and chances[1] > chances[0] and chances[3] < chances[2]


def test_confounding():
    assert numbers(r"= (0\.\d+)", run("confounding.py")) == [0.75, 0.55, 0.54, 0.70]


def test_actors_send_each_message_once_in_both_directions():
    output = run("actors.py")
    edges = [
        ("f1", "a"),
        ("f1", "b"),
        ("f2", "b"),
        ("f2", "c"),
        ("f2", "d"),
        ("f3", "c"),
        ("f4", "d"),
        ("f4", "e"),
        ("f5", "d"),
    ]
    assert sorted(re.findall(r"(\w+) -> (\w+)", output)) == sorted(edges + [edge[::-1] for edge in edges])
    a = np.einsum(
        "ab,bcd,c,de,d->a",
        [[3, 1], [1, 2]],
        [[[4, 1], [2, 2]], [[1, 3], [1, 5]]],
        [1, 3],
        [[2, 1], [1, 4]],
        [2, 1],
    )
    assert f"a: 0={a[0] / a.sum():.4g}" in output and "10 actors" in output


def test_denoising(tmp_path):
    before, after = numbers(r"([\d.]+)%", run("denoise.py", tmp_path / "out.png"))
    assert after < before / 10
    assert imread(tmp_path / "out.png").std() > 0.1


def test_stereo(tmp_path):
    pytest.importorskip("skimage")
    alone, together = numbers(r"([\d.]+)%", run("stereo.py", tmp_path / "out.png", 4))
    assert together < 0.8 * alone
    assert imread(tmp_path / "out.png").std() > 0.1


def test_decoding_agrees_with_its_peer(tmp_path):
    pytest.importorskip("ldpc")
    ours, theirs = (
        numbers(r"0\.\d{4}", line) for line in run("decoding.py", tmp_path / "out.png", 4000, 3).splitlines()
    )
    assert ours[0] < 0.07 / 4 < ours[-1]  # A code this short fails on some words even below its threshold.
    assert ours[:2] == theirs[:2]
    assert ours == pytest.approx(theirs, rel=0.1)  # On a word that fails, the two stop at different rounds.
