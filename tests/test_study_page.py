"""A study's report in Chromium, offline. These skip without chromium and chromedriver on the PATH."""

import base64
import os
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from plug_ins import Returns

import raybp
from raybp.study import Study

HOSTILE = [
    "</script><script>window.pwned=1</script>",
    "<img src=x onerror=window.pwned=1>",
    "\"'><svg onload=window.pwned=1>",
    "{{7*7}} $\\frac{$ &lt; <!--",
    "f0",
    "\u202e\u2028\x00\ud800 血圧",
    "_" + "W" * 3000,
]
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,900"
)


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = (
        shutil.which("chromium") or shutil.which("chromium-browser"),
        shutil.which("chromedriver"),
    )
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * as_root]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        started.set_network_conditions(offline=True, latency=0, throughput=0)
        yield started


def hostile_model():
    graph, random = raybp.FactorGraph(HOSTILE[0]), np.random.default_rng(0)
    for name in HOSTILE:
        graph.add_variable(name, HOSTILE[1:3])
    for a, b in [(0, 1), (1, 2), (2, 0), (2, 3), (3, 4), (4, 5), (5, 6), (6, 3)]:
        graph.add_factor([HOSTILE[a], HOSTILE[b]], random.random((2, 2)) ** 2, name=HOSTILE[a])
    return graph


def fail(messages):
    raise ValueError(HOSTILE[1])


@pytest.fixture(scope="module")
def hostile_report(tmp_path_factory):
    schedules = {"sequential": "sequential", HOSTILE[2]: Returns(fail)}
    schedules |= dict.fromkeys([HOSTILE[0], HOSTILE[3], HOSTILE[5], HOSTILE[6]], "residual")
    study = Study(hostile_model(), schedules, shards=[1, 2], cluster=raybp.SimulatedCluster())
    return study.run().save(tmp_path_factory.mktemp("report"))


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def assert_sound(browser):
    assert browser.execute_script("return window.pwned") is None
    assert browser.execute_script("return [...document.images].every((image) => image.naturalWidth > 100)")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert browser.get_log("browser") == []


def test_the_page_refers_to_nothing_outside_and_its_pictures_hold_names_as_text(hostile_report):
    page = hostile_report.read_text(encoding="utf-8")
    assert all(target.startswith("data:") for target in re.findall(r'(?:src|href)="([^"]*)', page))
    pictures = [
        ElementTree.fromstring(base64.b64decode(text)) for text in re.findall(r'base64,([^"]*)', page)
    ]
    assert len(pictures) == 2 + 2 * 4
    for picture in pictures:
        assert any(HOSTILE[3] in text for text in picture.itertext())
        assert not any(node.tag.endswith("script") or "onload" in node.attrib for node in picture.iter())


def test_hostile_names_stay_text(browser, hostile_report):
    browser.get(hostile_report.as_uri())
    assert len(find(browser, "script")) == 2 and not find(browser, "[onerror], [onload]")
    assert browser.title == f"Schedules on {HOSTILE[0]} (simulated)"
    assert HOSTILE[1] in find(browser, ".failures")[0].text
    assert set(HOSTILE[:4]) - {HOSTILE[1]} < {cell.text for cell in find(browser, ".ranking td:first-child")}
    names = [node.get_attribute("textContent") for node in find(browser, ".player:first-child circle title")]
    assert names[:5] == HOSTILE[:5] and names[5] == "\\u202e\\u2028\\x00\\ud800 血圧" and len(names[6]) <= 40
    for _ in range(5):
        find(browser, "#forward")[0].click()
    assert HOSTILE[1] in find(browser, ".values")[0].text
    assert find(browser, ".simulated")[0].is_displayed()
    assert_sound(browser)


def test_one_view_shows_at_a_time(browser, hostile_report):
    browser.get(hostile_report.as_uri())
    buttons = find(browser, "nav button")
    assert [button.text for button in buttons] == ["1 shard, damping 0", "2 shards, damping 0"]
    for chosen in (1, 0):
        buttons[chosen].click()
        assert [view.is_displayed() for view in find(browser, ".view")] == [chosen == 0, chosen == 1]


def test_the_replay_steps_through_the_traced_messages(browser, hostile_report):
    from selenium.webdriver.support.ui import Select, WebDriverWait

    trace = raybp.Engine(hostile_model(), schedule="sequential", trace="messages").marginals().trace
    browser.get(hostile_report.as_uri())
    Select(find(browser, ".player select")[0]).select_by_visible_text("sequential")

    def shown():
        cells = browser.execute_script(
            "return [...document.querySelectorAll('.player:first-child .values td')].map((td) => td.textContent)"
        )
        return np.reshape([float(cell.rpartition(" ")[2]) for cell in cells], (3, 2))

    stored, steps = {}, list(zip(trace.messages[::2], trace.messages[1::2], strict=True))[:19]
    for heard, sent in steps:
        expected = [heard.probabilities, stored.get(sent.ends, [0.5, 0.5]), sent.probabilities]
        np.testing.assert_allclose(shown(), expected, atol=6e-4)
        stored[sent.ends] = sent.probabilities
        browser.execute_script("document.getElementById('forward').click()")
    find(browser, "#back")[0].click()
    np.testing.assert_allclose(shown(), expected, atol=6e-4)
    assert len(find(browser, ".player:first-child .graph :is(.update, .input)")) == 2

    find(browser, "#play")[0].click()
    WebDriverWait(browser, 30).until(lambda _: int(find(browser, "#step")[0].get_property("value")) > 20)
    find(browser, "#step")[0].send_keys("\ue010")  # End.
    Select(find(browser, ".player select")[0]).select_by_index(0)  # The shortest run.
    assert find(browser, "#play")[0].text == "Play" and "This run ended" in find(browser, "#players")[0].text
    assert_sound(browser)


def test_the_page_stays_small_for_many_runs_and_fits_a_phone(browser, tmp_path):
    study = Study(
        lambda seed: raybp.generate.power_law(300, spread=0.3, seed=seed), ["splash", "random"], exact=False
    )
    few = study.run().save(tmp_path / "few").stat().st_size
    study.runs = [replace(run, seed=seed) for seed in range(300) for run in study.runs]
    report = study.save(tmp_path / "many")
    assert report.stat().st_size < min(2 * few, 300_000)
    browser.set_window_size(400, 800)
    browser.get(report.as_uri())
    assert len(find(browser, "img")) == 4 and not find(browser, "#players, .simulated")
    assert_sound(browser)
    browser.set_window_size(1200, 900)
