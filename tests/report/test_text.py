import io
import re

import pytest
from rich.console import Console

import placement as pl
from placement.report.folding import fold_names
from placement.util.text import count, size
from tests.report.nets import TWO_GPUS, mlp_report


def rows(report):
    return [re.split(r"\s{2,}", line.strip()) for line in str(report).splitlines()]


def fan(names):
    """A report in which a tensor of each name crosses. Each name comes with its width."""
    with pl.AttrScope(ctx_group="front"):
        data = pl.sym.Variable("data")
        parts = [pl.sym.tile(data + i, reps=(1, n), name=k) for i, (k, n) in enumerate(names)]
    net = pl.sym.concat(*parts, ctx_group="back")
    return pl.cost_report(net, {"data": (16, 16)}, group2ctx=TWO_GPUS)


@pytest.fixture(autouse=True)
def eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_the_text_has_totals_a_matrix_tensors_and_devices():
    report = mlp_report()
    shown = rows(report)
    assert ["A step (forward and backward) moves 64.0 KiB (65,536 bytes) in 2 copies"] in shown
    for row in (
        ["between GPUs", "64.0 KiB", "forward", "32.0 KiB"],
        ["to and from the host", "0 B", "backward", "32.0 KiB"],
        ["gpu(0)", ".", "32.0 KiB"],
        ["gpu(1)", "32.0 KiB", "."],
        ["fc1_output", "gpu(0) -> gpu(1)", "forward", "64x128", "32.0 KiB"],
    ):
        assert row in shown
    peak = size(report.to_dict()["devices"]["gpu(0)"]["peak_bytes"])
    assert ["gpu(0)", "393 KiB", "25.7 M", peak] in [row[:4] for row in shown]
    assert repr(report) == str(report)


def test_the_matrix_has_sources_down_and_destinations_across():
    shown = rows(mlp_report(grad_req="null"))
    assert ["gpu(0)", ".", "32.0 KiB"] in shown
    assert ["gpu(1)", ".", "."] in shown


def test_one_device_moves_nothing():
    text = str(mlp_report(group2ctx=None, ctx=pl.gpu(3)))
    assert "stays on gpu(3)" in text
    assert "no group2ctx was given" in " ".join(text.split())


def test_repeats_fold_into_one_row_and_rows_are_largest_first():
    report = fan([("big", 8), ("lstm2_t99", 2), *((f"lstm2_t{t}", 1) for t in range(12))])
    assert [(row[0], *row[3:]) for row in rows(report) if "gpu(0) -> gpu(1)" in row] == [
        ("lstm2_t{0..11}_output", "16x16", "12", "12.0 KiB"),
        ("big_output", "16x128", "1", "8.00 KiB"),
        ("lstm2_t99_output", "16x32", "1", "2.00 KiB"),
    ]
    assert len(report.to_dict()["transfers"]) == 14


@pytest.mark.parametrize(
    ("numbers", "folded"),
    [([10, 9], "{9,10}"), ([1, 2, 4], "{1,2,4}"), (range(0, 20, 2), "{0,2,...,18}")],
)
def test_a_folded_name_claims_no_number_that_is_missing(numbers, folded):
    assert f"t{folded}_output" in str(fan([(f"t{number}", 1) for number in numbers]))


@pytest.mark.parametrize(
    ("name", "shown"),
    [("[/red]:cat:", "[/red]:cat:"), ("a\x1b[2J\nb", "a\\x1b[2J\\nb"), ("層\u202e", "層\\u202e")],
)
def test_a_name_is_only_text(name, shown):
    report = mlp_report(name, group2ctx={**TWO_GPUS, name: pl.gpu(2)})
    terminal = Console(file=io.StringIO(), width=100, force_terminal=True)
    terminal.print(report)
    for text in (str(report), terminal.file.getvalue()):
        assert f"{shown}_output" in text
        assert re.sub(r"\x1b\[[0-9;]*m|\n", "", text).isprintable()
    assert report.to_dict()["transfers"][0]["tensor"] == f"{name}_output"


@pytest.mark.parametrize("width", [80, 100])
def test_many_devices_and_long_names_fit_with_nothing_cut_off(monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    net = pl.sym.Variable("data", ctx_group="0")
    for number in range(1, 16):
        net = pl.sym.sin(net, name="Q" * (70 + number), ctx_group=str(number))
    group2ctx = {str(number): pl.gpu(number) for number in range(16)}
    report = pl.cost_report(net, {"data": (64, 128, 56, 56)}, group2ctx=group2ctx)
    text = str(report)
    assert max(map(len, text.splitlines())) <= width
    assert "…" not in text
    assert text[text.index("Tensors") :].count("Q") == sum(
        each["tensor"].count("Q") for each in report.to_dict()["transfers"]
    )
    assert text.count("64x128x56x56") == 15
    assert text[text.index("Between") : text.index("Tensors")].count("98.0 MiB") == 15


def test_a_long_name_breaks_between_its_words():
    names = [row[0] for row in rows(mlp_report("resnetv10_stage1_activation1_branch2"))]
    assert names[names.index("resnetv10_stage1_activation1_") + 1] == "branch2_output"


def test_units():
    sizes = {0: "0 B", 1023: "1023 B", 1024: "1.00 KiB", 10239: "10.0 KiB", 102399: "100 KiB"}
    assert {n: size(n) for n in sizes} == sizes
    assert size(2**20 - 1) == "1.00 MiB"
    assert [count(n) for n in (999, 1250, 999_999, 3 * 10**12)] == [
        "999",
        "1.25 k",
        "1.00 M",
        "3.00 T",
    ]


def replicated(front, back):
    return mlp_report(group2ctx={"front": front, "back": back}, grad_req="null")


def test_alike_replicas_share_a_row_with_all_their_copies():
    gpus = [pl.gpu(number) for number in range(32)]
    few, many = replicated(gpus[:8], gpus[8:16]), replicated(gpus[:16], gpus[16:])
    assert len(rows(many)) <= len(rows(few)) + 2
    figures = many.to_dict()
    assert len(figures["devices"]) == 32
    assert ["From \\ to", "gpu(0)", "gpu(1..15)", "gpu(16)", "gpu(17..31)"] in rows(many)
    assert ["gpu(1..15)", ".", ".", ".", size(15 * 4 * 128 * 4)] in rows(many)
    peak = max(figures["devices"][str(device)]["peak_bytes"] for device in gpus[17:])
    assert ("gpu(17..31)", size(peak)) in [(row[0], row[-1]) for row in rows(many)]
    page = many.to_html()
    assert page.count('class="level"') == 4 and page.count('class="lane"') == 1 + 4
    assert "gpu(17..31)" in page and "gpu(30)</" not in page


def test_a_row_that_is_no_range_is_spelled_out():
    hosts = [pl.gpu(number, process=process) for process in range(3) for number in range(4)]
    text = " ".join(str(replicated(hosts, pl.cpu(0))).split())
    assert "gpu(1) +10 is gpu(1..3), gpu(0..3, process=1..2)." in text


def test_a_long_table_ends_in_one_row_for_the_rest():
    names = [(f"t{chr(97 + number)}", 30 - number) for number in range(20)]
    shown = rows(fan(names))
    assert sum("gpu(0) -> gpu(1)" in row for row in shown) == 16
    assert ["4 more", "4", size(1024 * (14 + 13 + 12 + 11))] in shown
    assert ["7 more", "7", "7.00 KiB"] in rows(
        fan([("big", 2000), *((n, 1) for n, _ in names[:7])])
    )


def test_an_all_reduce_is_one_row_named_by_its_largest_gradient(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    gpus = [pl.gpu(number) for number in range(16)]
    shown = rows(mlp_report(group2ctx={"front": gpus, "back": gpus}))
    (row,) = [row for row in shown if row[0].startswith("all-reduce")]
    assert row[0].startswith("all-reduce of fc1_weight") and row[1] == "among gpu(0..15)"


@pytest.mark.parametrize(
    ("shares", "folded"), [(["4:8", "0:4", "8:9"], "w[0:9]"), (["0:2", "4:6"], "w[{0,4}:{2,6}]")]
)
def test_shares_of_a_stack_fold_into_one_only_if_they_meet(shares, folded):
    assert list(fold_names(f"w[{share}]" for share in shares)) == [folded]
