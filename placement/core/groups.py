"""`group2ctx`: the map from a model's groups to devices."""

from collections.abc import Collection, Mapping

from placement.core.context import Context, ContextLike, as_place
from placement.core.errors import BadTypeError, GraphError, did_you_mean, listed, nearest
from placement.core.findings import Finding


class GroupMap:
    """A checked `group2ctx`, with the default context for what it does not cover."""

    def __init__(self, group2ctx: Mapping[str, ContextLike] | None, ctx: ContextLike) -> None:
        if group2ctx is not None and not isinstance(group2ctx, Mapping):
            raise BadTypeError(
                f"group2ctx is {group2ctx!r}; expected a dict such as {{'front': cpu(0)}}."
            )
        self.default = as_place(ctx, "ctx")
        self.devices: dict[str, Context] = {}
        for group, device in (group2ctx or {}).items():
            if not isinstance(group, str) or device is None:
                raise BadTypeError(
                    f"group2ctx maps {group!r} to {device!r}; expected a group's name mapped to "
                    "a context, such as {'front': cpu(0)}."
                )
            self.devices[group] = as_place(device, f"group2ctx[{group!r}]")

    def device(self, group: str | None, owner: object) -> Context | None:
        """Where `group` goes, or `None` if that is left open. `owner` is a node in the group."""
        if group is None or not self.devices:
            return None
        if group not in self.devices:
            raise GraphError(
                f"{owner} is in group {group!r}, but group2ctx has only {listed(self.devices)}. "
                f"Map {group!r} to a device." + did_you_mean(group, self.devices)
            )
        return self.devices[group]

    def findings(self, tags: Collection[str]) -> list[Finding]:
        """What is odd about this map, for a model with these tags."""
        if tags and not self.devices:
            message = (
                f"The model has the groups {listed(sorted(tags))}, but no group2ctx was given, "
                f"so all of it runs on {self.default}."
            )
            return [Finding("groups_not_mapped", message)]
        findings = []
        for group in self.devices:
            if group not in tags:
                close = nearest(group, tags, cutoff=0)
                hint = f"The nearest group is {close!r}." if tags else "The model has no tags."
                message = f"group2ctx has the key {group!r}, which nothing is tagged with. {hint}"
                findings.append(Finding("unused_group", message))
        return findings
