"""`Topology`: the machines that a report's times are for."""

from __future__ import annotations

import dataclasses
import json
import os
import tomllib
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from placement.cost.hardware import Device, Host, Link, check_table, read_part, table_of
from placement.cost.presets import DEFAULT_GPU, PRESETS, preset_tables
from placement.devices import DEVICE_TYPES, Context, members, parse_context
from placement.errors import BadTypeError, BadValueError, FileError, did_you_mean, listed
from placement.util.files import PathLike, atomic_write
from placement.util.system import core_count

FORMAT = 1
_KEYS = ("format", "name", "basis", "host", "devices", "links", "network")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Topology:
    """The speeds of some devices and of the links between them.

    Get one from `Topology.preset`, or load the file that `placement calibrate` writes.

    Attributes:
        name: What a report calls it.
        basis: Where its figures come from, in a few words.
    """

    name: str
    basis: str
    host: Host
    devices: Mapping[str, Device]
    links: Mapping[tuple[str, str], Link]
    network: Link | None

    @staticmethod
    def preset(name: str) -> Topology:
        """Hosts of eight common GPUs, such as `"v100-pcie"` or `"h100-nvlink"`."""
        if name not in PRESETS:
            raise BadValueError(
                f"There is no preset {name!r}; expected one of {listed(PRESETS)}."
                + did_you_mean(str(name), PRESETS)
            )
        return from_tables(preset_tables(name))

    @staticmethod
    def load(path: PathLike) -> Topology:
        """The topology in a TOML file."""
        try:
            tables = tomllib.loads(Path(path).read_text("utf-8-sig"))
            if tables.get("format") != FORMAT:
                raise BadValueError(
                    f"its format is {tables.get('format')!r}; expected `format = {FORMAT}`."
                )
            return from_tables({"name": Path(path).stem, **tables})
        except (OSError, ValueError, OverflowError, RecursionError) as error:
            reason = str(getattr(error, "strerror", error)).rstrip(".")
            reason += "" if reason.endswith("?") else "."
            raise FileError(f"Cannot load the topology {os.fspath(path)!r}: {reason}") from None

    def save(self, path: PathLike) -> None:
        """Write the file that `load` reads."""
        tables = [
            ("", {"format": FORMAT, "name": self.name, "basis": self.basis}),
            ("[host]\n", table_of(self.host)),
            *((f"[devices.{_toml(key)}]\n", table_of(each)) for key, each in self.devices.items()),
            *(("[[links]]\n", {"between": e, **table_of(each)}) for e, each in self.links.items()),
            *([("[network]\n", table_of(self.network))] if self.network else []),
        ]
        text = "\n".join(
            header + "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
            for header, table in tables
        )
        with atomic_write(path) as stream:
            stream.write(text.encode())

    def __getstate__(self) -> dict[str, Any]:
        """The tables of its file."""
        return {
            "format": FORMAT,
            "name": self.name,
            "basis": self.basis,
            "host": table_of(self.host),
            "devices": {key: table_of(each) for key, each in self.devices.items()},
            "links": [{"between": ends, **table_of(each)} for ends, each in self.links.items()],
            "network": self.network and table_of(self.network),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release pickled the fields themselves.
        vars(self).update(vars(from_tables(state)) if "format" in state else state)

    def __repr__(self) -> str:
        return f"<Topology {self.name!r}: {self.basis}>"


# A topology, a preset's name or a file's path.
TopologyLike: TypeAlias = Topology | PathLike


class Route(NamedTuple):
    """The link that a copy takes, and the channels whose bandwidth it shares with others."""

    link: Link
    channels: tuple[Hashable, ...]


def as_topology(given: TopologyLike | None, contexts: Iterable[Context] = ()) -> Topology:
    """The `topology` argument of an entry point. `None` is the default for `contexts`."""
    if given is None:
        return default_topology(contexts)
    if isinstance(given, Topology):
        return given
    if not isinstance(given, str | os.PathLike):
        raise BadTypeError(
            f"topology is {given!r}; expected a Topology, a preset's name or a file's path."
        )
    if isinstance(given, str) and given in PRESETS:
        return Topology.preset(given)
    if isinstance(given, str) and not os.path.exists(given):
        raise BadValueError(
            f"The topology {given!r} is neither a file nor one of the presets {listed(PRESETS)}."
            + did_you_mean(given, PRESETS)
        )
    return Topology.load(given)


def default_topology(contexts: Iterable[Context]) -> Topology:
    """What is assumed of these devices when the user says nothing."""
    kinds = tuple(sorted({m.device_type for each in contexts for m in members(each)} - {"cpu"}))
    tables = preset_tables(DEFAULT_GPU, kinds)
    if not kinds:
        tables.update(name=f"{core_count()}-core CPU", basis="typical figures, not this machine's")
        del tables["host"]
    return from_tables(tables)


def device_in(topology: Topology, context: Context) -> Device:
    """The figures of a device: its own, or else those of its type."""
    for key in _keys(context):
        if key in topology.devices:
            return topology.devices[key]
    raise BadValueError(
        f"The topology {topology.name!r} does not describe {context}; it has "
        f"{listed(topology.devices)}. Add a [devices.{context.device_type}] table, or use another."
    )


def host_of(topology: Topology, context: Context) -> int:
    """The number of the host that a device is in."""
    host = topology.host
    further = context.device_id // host.gpus if host.gpus and context.device_type != "cpu" else 0
    return context.process // host.processes + further


def adapter_of(topology: Topology, context: Context) -> tuple[int, int]:
    """A device's host, and the number there of the network adapter that it uses."""
    host, count = topology.host, topology.host.adapters or 1
    gpus = host.gpus or count
    slot = context.process % host.processes * gpus // host.processes + context.device_id
    return host_of(topology, context), slot % gpus * count // gpus


def route(topology: Topology, source: Context, target: Context) -> Route:
    """How a copy goes. Of the links that fit, one that names a device beats one for its type."""
    hosts = host_of(topology, source), host_of(topology, target)
    if hosts[0] != hosts[1]:
        if topology.network is None:
            raise BadValueError(
                f"{source} and {target} are on different hosts, but the topology "
                f"{topology.name!r} has no [network] table. Add one."
            )
        sender, receiver = adapter_of(topology, source), adapter_of(topology, target)
        ends: tuple[Hashable, ...] = ("send", sender), ("receive", receiver)
        return Route(topology.network, ("network",) if topology.network.shared else ends)
    for key in (_between(one, other) for one in _keys(source) for other in _keys(target)):
        if link := topology.links.get(key):
            ends = (key, "send", source), (key, "receive", target)
            return Route(link, ((key, hosts[0]),) if link.shared else ends)
    raise BadValueError(
        f"The topology {topology.name!r} has no link between {source} and {target}. Add a "
        f'[[links]] table with between = ["{source.device_type}", "{target.device_type}"].'
    )


def host_route(topology: Topology, device: Context, is_fetch: bool) -> Route:
    """How a device fetches from its own host's memory, or stores there."""
    for key in (_between("cpu", name) for name in _keys(device)):
        if link := topology.links.get(key):
            own = key, "receive" if is_fetch else "send", device
            return Route(link, ((key, host_of(topology, device)) if link.shared else own,))
    raise BadValueError(
        f"The topology {topology.name!r} has no link between {device} and the host's memory. Add "
        f'a [[links]] table with between = ["cpu", "{device.device_type}"].'
    )


def from_tables(tables: Mapping[str, Any]) -> Topology:
    """The topology that a file's tables describe."""
    check_table(tables, "the file", _KEYS, ["devices"])
    words = {"name": tables["name"], "basis": tables.get("basis", "figures from its file")}
    for key, value in words.items():
        if not isinstance(value, str):
            raise BadValueError(f"{key} is {value!r}; expected text in quotes.")
    network = tables.get("network")
    return Topology(
        **words,
        host=read_part(Host, tables.get("host", {}), "host"),
        devices=_devices(tables["devices"]),
        links=_links(tables.get("links", [])),
        network=None if network is None else read_part(Link, network, "network"),
    )


def _devices(tables: Any) -> dict[str, Device]:
    """A table for one device needs only what differs from that for its type."""
    check_table(tables, "devices")
    devices = {}
    for name, table in tables.items():
        check_table(table, f"devices.{name}")
        key = _key(name)
        if key in devices:
            raise BadValueError(f"devices describes {key} twice. Describe it once.")
        usual = tables.get(key.partition("(")[0], {})
        check_table(usual, f"devices.{key.partition('(')[0]}")
        devices[key] = read_part(Device, {**usual, **table}, f"devices.{name}")
    return devices


def _links(tables: Any) -> dict[tuple[str, str], Link]:
    if not isinstance(tables, list):
        raise BadValueError("links is not a list of tables. Start each link with [[links]].")
    links = {}
    for number, table in enumerate(tables):
        where = f"links[{number}]"
        check_table(table, where, required=["between"])
        figures = dict(table)
        match figures.pop("between"):
            case [str(one), str(other)]:
                key = _between(_key(one), _key(other))
            case ends:
                raise BadValueError(
                    f'{where}.between is {ends!r}; expected two, as ["cpu", "gpu"].'
                )
        if key in links:
            raise BadValueError(f"There are two links between {key[0]} and {key[1]}. Give one.")
        links[key] = read_part(Link, figures, where)
    return links


def _key(name: str) -> str:
    return name if name in DEVICE_TYPES else str(parse_context(name))


def _keys(context: Context) -> tuple[str, str]:
    return str(context), context.device_type


def _between(one: str, other: str) -> tuple[str, str]:
    return min(one, other), max(one, other)


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, float) and float(f"{value:.6g}") == value:
        return f"{value:.6g}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
