"""The page's content, read without a browser."""

import html
import re
from collections import Counter

import jax
import pytest

import placement as pl
from placement.cli.main import main
from placement.report.html import canvas
from placement.report.html.diagram import diagram
from placement.report.html.groups import group_graph
from placement.report.html.lanes import lanes
from placement.report.html.levels import levels
from placement.util.text import duration
from tests.report.nets import TWO_GPUS, mlp, mlp_report
from tests.report.pages import chain, chain_report

EXAMPLE = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 8), (4, 8))]


def loss(weight, x):
    with pl.AttrScope(ctx_group="front"):
        x = x @ weight
    with pl.AttrScope(ctx_group="back"):
        x = x @ weight
    return x.sum()


CASES = {
    "two stages": mlp_report,
    "pipeline": lambda: chain_report(4, 4, options=pl.Options(microbatches=4)),
    "recomputed": lambda: chain_report(4, 2, options=pl.Options(recompute="stage")),
    "replicas": lambda: mlp_report(group2ctx={"front": [pl.gpu(0), pl.gpu(1)], "back": pl.gpu(2)}),
    "joined groups": lambda: chain_report(30, 3),
    "function": lambda: pl.value_and_grad(loss, group2ctx=TWO_GPUS).report(*EXAMPLE),
    "no work": lambda: pl.jit(lambda x: x).report(EXAMPLE[0]),
    "no device": lambda: pl.jit(lambda: None).report(),
    "one device": lambda: mlp_report(group2ctx=None),
}


@pytest.fixture(scope="module", params=CASES)
def report(request):
    return CASES[request.param]()


def test_the_bands_carry_every_byte_along_its_route(report):
    expected, drawn = Counter(), Counter()
    for transfer in report.to_dict()["transfers"]:
        expected[transfer["src"], transfer["dst"]] += transfer["bytes"]
    for (source, reader), nbytes in group_graph(report._forecast.plan).moved.items():
        drawn[str(source.device), str(reader.device)] += nbytes
    assert drawn == expected
    bands = re.findall(r'data-bytes="(\d+)"', report.to_html())
    assert sum(map(int, bands)) == expected.total()


def test_the_groups_do_all_of_each_devices_work(report):
    flops = Counter()
    for group in group_graph(report._forecast.plan).groups:
        flops[str(group.device)] += group.flops
    assert flops == {name: load["flops"] for name, load in report.to_dict()["devices"].items()}


def test_memory_over_time_reaches_each_reported_peak(report):
    plan, timeline = report._forecast.plan, report._forecast.timeline
    devices = report.to_dict()["devices"]
    for device, steps in levels(plan, timeline, plan.devices).items():
        assert max(step.held.total() for step in steps) == devices[str(device)]["peak_bytes"]
        assert [step.x for step in steps] == sorted({step.x for step in steps})


def test_the_bars_fill_each_devices_busy_share(report):
    plan, timeline = report._forecast.plan, report._forecast.timeline
    drawn = {
        lane.name: sum(bar.width * bar.filled for bar in lane.bars) / canvas.SPAN
        for lane in lanes(plan, timeline, plan.devices, report._summary.rows.of)
        if lane.device
    }
    devices = report.to_dict()["devices"]
    assert drawn == pytest.approx({name: load["busy_share"] for name, load in devices.items()})


def test_groups_that_share_a_segment_keep_their_own_names():
    plan = chain_report(6, 6)._forecast.plan
    assert len(plan.segments) < 12
    groups = [(group.names, group.device) for group in group_graph(plan).groups]
    assert groups == [([f"g{i}"], pl.gpu(i)) for i in range(6)]


def test_a_band_is_as_thick_as_its_bytes():
    net = chain([64, 32, 16, 8])
    devices = {f"g{i}": pl.gpu(i) for i in range(4)}
    page = pl.cost_report(net, {"data": (8, 8)}, group2ctx=devices).to_html()
    bands = re.findall(r'stroke-width="([\d.]+)" data-bytes="(\d+)"', page)
    assert bands == [("16", "4096"), ("8", "2048"), ("4", "1024")]


@pytest.mark.parametrize(
    ("batch", "headline", "alone"),
    [
        (8, "A step takes {} on 4 devices, and fits in memory", "take"),
        (9 * 2**15, "A step takes {} on 4 devices, and fits in memory", "need"),
        (2**22, "A step does not fit in memory; it would take {} on 4 devices", "need"),
    ],
)
def test_the_verdict_comes_first(batch, headline, alone):
    report = chain_report(4, 4, batch, 2048, topology="v100-nvlink")
    page, headline = report.to_html(), headline.format(duration(report.step_seconds))
    assert re.search("<h1[^>]*>([^<]*)", page)[1] == str(report).splitlines()[0] == headline
    assert f"gpu(0) alone would {alone}" in page[: page.index("</header>")]
    sections = re.findall(r'<(?:header|section) id="(\w+)"', page)
    assert sections[:6] == ["verdict", "findings", "groups", "timeline", "memory", "matrix"]


def test_the_page_refers_to_nothing_outside_itself(report):
    page = report.to_html()
    assert page.isascii()
    assert not re.search(r"\b(src|href|url)\s*[=(]|@import|//\w+\.", page)


def test_a_notebook_gets_the_page_in_a_sandbox():
    report = mlp_report()
    frame = re.fullmatch(r'<iframe ([^>]*) srcdoc="([^"<>]*)"></iframe>', report._repr_html_())
    assert 'sandbox="allow-scripts"' in frame[1]
    assert html.unescape(frame[2]) == report.to_html()


def test_many_devices_and_long_names_make_a_page_of_bounded_size():
    net = chain(range(8, 48), name="x" * 100_000)
    devices = {f"g{i}": pl.gpu(i) for i in range(40)}
    page = pl.cost_report(net, {"data": (8, 8)}, group2ctx=devices).to_html()
    assert "the first 32 of 40 devices" in page
    assert len(page) < 500_000


def test_the_command_writes_the_page_to_a_file(tmp_path, capsys):
    mlp().save(tmp_path / "net-symbol.json")
    placed = ["--shape", "data=64,784", "--map", "front=gpu:0", "--map", "back=gpu:1"]
    command = ["report", str(tmp_path / "net-symbol.json"), *placed, "-o"]
    assert main([*command, str(tmp_path / "page.html")]) == 0
    assert (tmp_path / "page.html").read_text() == mlp_report().to_html() + "\n"
    assert "<html" not in capsys.readouterr().out
    assert main([*command, str(tmp_path / "missing" / "page.html")]) == 2
    assert "Cannot write" in capsys.readouterr().err


def test_a_long_pipeline_of_alike_stages_has_few_lanes():
    devices = {f"g{i}": pl.gpu(i) for i in range(40)}
    page = pl.cost_report(chain([8] * 40), {"data": (8, 8)}, group2ctx=devices).to_html()
    assert "gpu(1..38)" in page
    assert page.count('class="level"') == 3


def test_stages_go_from_left_to_right_though_the_last_starts_first():
    def staged(weight, x, y):
        with pl.AttrScope(ctx_group="back"):
            y = y * 2
        with pl.AttrScope(ctx_group="front"):
            x = x @ weight
        with pl.AttrScope(ctx_group="back"):
            return (x * y).sum()

    summary = pl.jit(staged, TWO_GPUS).report(*EXAMPLE, EXAMPLE[1])._summary
    boxes = diagram(summary.forecast.plan, list(summary.devices), summary.rows.of).boxes
    assert [box.label for box in sorted(boxes)] == ["front", "back"]
    assert boxes[0].x != boxes[1].x


def test_rows_of_replicas_show_their_all_reduces_and_the_whole_critical_path():
    gpus = [pl.gpu(number) for number in range(16)]
    report = mlp_report(group2ctx={"front": gpus[:8], "back": gpus[8:]})
    plan, timeline, rows = report._forecast.plan, report._forecast.timeline, report._summary.rows
    drawn = lanes(plan, timeline, list(rows.names), rows.of)
    assert all(any("among gpu(" in bar.tip for bar in lane.copies) for lane in drawn[1:])
    marked = [bar for lane in drawn for bar in lane.critical]
    for span in timeline.critical_path:
        x = canvas.Clock(timeline.step_seconds).x((span.start + span.end) / 2)
        assert any(bar.x <= x <= bar.x + bar.width for bar in marked)
