"""Filling in the page's templates.

Every value is escaped as it is written, and none is ever written into a script or a style sheet.
"""

import base64
import functools
import hashlib
import html
from collections import Counter
from typing import Any

import jinja2
import markupsafe

from placement.cost.memory import Kind
from placement.cost.topology import device_in
from placement.devices import Context
from placement.options import plain_options
from placement.report import lead, times
from placement.report.html import canvas
from placement.report.html.diagram import diagram
from placement.report.html.lanes import lanes
from placement.report.html.levels import areas, levels
from placement.report.html.tables import Figure, tables
from placement.report.rows import MOST_ROWS
from placement.report.summary import Summary
from placement.util.text import duration, printable, size

_MOST_FINDINGS = 40
_COLOURS = 8


def page(summary: Summary) -> str:
    """The whole document. It is ASCII, so it survives any encoding."""
    forecast = summary.forecast
    plan, timeline = forecast.plan, forecast.timeline
    rows = summary.rows
    devices = list(rows.names)[:MOST_ROWS]
    sent = Counter[tuple[Context, Context]]()
    for transfer in rows.between(summary.transfers):
        sent[transfer.source, transfer.destination] += transfer.nbytes
    peaks = {device: load.peak.total() for device, load in summary.devices.items()}
    held = levels(plan, timeline, devices)
    document = (
        _templates()
        .get_template("page.html")
        .render(
            summary=summary,
            forecast=forecast,
            headline=lead.headline(summary),
            sentences=lead.sentences(summary),
            times=times,
            findings=summary.notable[:_MOST_FINDINGS],
            options={k: v for k, v in plain_options(summary.options).items() if v},
            devices=devices,
            colours={device: number % _COLOURS for number, device in enumerate(rows.names)},
            names=rows.names,
            diagram=diagram(plan, devices, rows.of),
            sent=sent,
            clock=canvas.Clock(timeline.step_seconds),
            lanes=lanes(plan, timeline, devices, rows.of),
            peaks=peaks,
            capacities={each: device_in(forecast.topology, each).memory_bytes for each in devices},
            levels=held,
            kinds=[k for k in Kind if any(step.held[k] for own in held.values() for step in own)],
            tables=tables(summary),
        )
    )
    return document.encode("ascii", "xmlcharrefreplace").decode()


def framed(document: str) -> str:
    """The document in a frame that shares no style and no script with the page around it."""
    return (
        '<iframe title="Placement report" sandbox="allow-scripts" '
        'style="width:100%;height:48rem;border:0;resize:vertical" '
        f'srcdoc="{html.escape(document)}"></iframe>'
    )


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__)
    templates = jinja2.Environment(
        loader=loader,
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = loader.get_source(templates, "sort.js")[0]
    templates.globals.update(
        canvas=canvas,
        areas=areas,
        script=markupsafe.Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    templates.filters.update(
        size=size,
        duration=duration,
        percent="{:.0%}".format,
        short=canvas.clipped,
    )
    templates.tests.update(
        figure=lambda cell: isinstance(cell, Figure), device=lambda cell: isinstance(cell, Context)
    )
    return templates


def _shown(value: Any) -> Any:
    """A value as it is to be written, before it is escaped."""
    if isinstance(value, float):
        return f"{round(value, 2):g}"
    return value if isinstance(value, markupsafe.Markup) else printable(str(value))
