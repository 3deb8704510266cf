"""The page in headless Chromium.

One run of the browser opens a harness, which loads the pages from their files in frames, uses them
and writes down what it saw.
"""

import html
import json
import os
import re
import shutil
import signal
import subprocess

import pytest

import placement as pl
from tests.report.pages import chain, chain_report

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")

TENSOR = '</td><script>top.hacked=1</script><img src=x onerror="top.hacked=1">{{7*7}}&amp;é\x1b'
GROUP = "\"'></title><b>\u202e"
CANARY = "the console is being read"

HARNESS = """<!DOCTYPE html>
<style>iframe { width: 1200px; height: 800px } h1 { font-size: 7px }</style>
<h1>Notebook</h1><pre id="seen"></pre>
<iframe id="small" src="small.html"></iframe><iframe id="hostile" src="hostile.html"></iframe>
<iframe id="large" src="large.html"></iframe><iframe id="pipeline" src="pipeline.html"></iframe>
<iframe id="replicas" src="replicas.html"></iframe>
<div id="cell">CELL</div>
<script>
function look(page) {
  const all = (selector) => [...page.querySelectorAll(selector)];
  const rectangles = (selector) => all(selector).map((each) => each.getBoundingClientRect());
  const column = (n) => all("#tensors tbody tr").map((row) => row.cells[n].textContent);
  const click = (n) => (all("#tensors th button")[n].click(), column(n));
  const meet = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const drawn = rectangles(".group rect, text.bytes");
  return {
    names: [click(0), click(0)],
    bytes: [click(6), click(6)],
    tags: [...new Set(all("*").map((each) => each.localName))].sort(),
    scripts: page.scripts.length,
    groups: all(".group title").map((each) => each.textContent),
    elements: all("*").length,
    too_wide: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    clipped: drawn.concat(rectangles(".band"))
      .filter((each) => each.right > rectangles("#groups svg")[0].right + 1).length,
    overlaps: drawn.filter((a, i) => drawn.slice(0, i).some((b) => meet(a, b))).length,
    least_text: Math.min(...rectangles("svg text").map((each) => each.height)),
    numbered_bars: all(".on-bar").filter((each) => /^[0-9]+$/.test(each.textContent)).length,
  };
}
onload = () => {
  console.error("CANARY");
  const seen = {
    hacked: "hacked" in window,
    margin: getComputedStyle(document.body).margin,
    cell_is_closed: document.querySelector("#cell iframe").contentDocument === null,
  };
  for (const frame of document.querySelectorAll("body > iframe"))
    seen[frame.id] = look(frame.contentDocument);
  document.getElementById("seen").textContent = JSON.stringify(seen);
};
</script>
"""


def small_report(name, first_group):
    net = chain([300, 20, 100, 2], name)
    net = pl.sym.load_json(net.tojson().replace('"g0"', json.dumps(first_group)))
    group2ctx = {first_group: pl.gpu(0), **{f"g{i}": pl.gpu(i) for i in (1, 2, 3)}}
    return pl.cost_report(net, {"data": (4, 8)}, group2ctx=group2ctx)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    pairs = {f"g{i}": [pl.gpu(2 * i), pl.gpu(2 * i + 1)] for i in range(8)}
    reports = {
        "small": small_report("fc", "g0"),
        "hostile": small_report(TENSOR, GROUP),
        "large": chain_report(500, 3),
        "pipeline": chain_report(8, 8, 2**16, 8192, options=pl.Options(microbatches=16)),
        "replicas": pl.cost_report(chain([8] * 8), {"data": (8, 8)}, group2ctx=pairs),
    }
    for name, report in reports.items():
        (folder / f"{name}.html").write_text(report.to_html())
    harness = HARNESS.replace("CANARY", CANARY).replace("CELL", reports["hostile"]._repr_html_())
    (folder / "harness.html").write_text(harness)
    command = [
        BROWSER,
        "--headless",
        "--no-sandbox",  # Chromium's own does not work as root, or in most containers.
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--allow-file-access-from-files",
        "--enable-logging=stderr",
        f"--user-data-dir={folder / 'profile'}",
        "--dump-dom",
        (folder / "harness.html").as_uri(),
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as browser:
        try:
            dom, log = browser.communicate(timeout=120)
        except subprocess.TimeoutExpired:
            os.killpg(browser.pid, signal.SIGKILL)
            raise
    written = re.search('<pre id="seen">(.+?)</pre>', dom)
    assert written, log
    console = [line for line in log.splitlines() if ":CONSOLE" in line]
    return {**json.loads(html.unescape(written[1])), "console": console}


def test_the_pages_log_nothing(seen):
    # Their content security policy would log any attempt to fetch something.
    assert [CANARY in line for line in seen["console"]] == [True]


def test_figures_sort_by_value_and_names_by_alphabet(seen):
    falling = [size for size in ("4.69 KiB", "1.56 KiB", "320 B") for _ in range(2)]
    assert seen["small"]["bytes"] == [falling, falling[::-1]]
    rising = [f"fc{i}_tanh_output" for i in (0, 0, 1, 1, 2, 2)]
    assert seen["small"]["names"] == [rising, rising[::-1]]


def test_hostile_names_stay_text(seen):
    hostile = seen["hostile"]
    assert not seen["hacked"]
    assert (hostile["tags"], hostile["scripts"]) == (seen["small"]["tags"], 1)
    assert hostile["names"][0][0] == TENSOR.replace("\x1b", r"\x1b") + "0_tanh_output"
    assert hostile["groups"][0].startswith(GROUP.replace("\u202e", r"\u202e") + " on gpu(0)")


def test_a_notebook_shares_nothing_with_the_page(seen):
    assert seen["cell_is_closed"]
    assert seen["margin"] == "8px"  # The page sets its own to 0.


@pytest.mark.parametrize("name", ["small", "hostile", "large", "pipeline", "replicas"])
def test_the_pictures_are_legible(seen, name):
    page = seen[name]
    assert not page["too_wide"]
    assert page["overlaps"] == page["clipped"] == 0
    assert page["least_text"] >= 10
    assert page["elements"] < 10_000


def test_a_long_pipeline_shows_its_micro_batches(seen):
    assert len(seen["pipeline"]["groups"]) == 8
    assert seen["pipeline"]["numbered_bars"] >= 8 * 16
