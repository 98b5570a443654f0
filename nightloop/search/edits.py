"""The single-field edits of a setting, derived from the field definitions."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nightloop.models.canonical import Json, canonical
from nightloop.models.fields import Field, Fields, SettingError, path_text
from nightloop.models.parse import parse
from nightloop.models.setting import Setting
from nightloop.models.specs import MECHANISMS
from nightloop.models.specs.frame import LAYER_LOOP, LM_HEAD, NORM, ROOT

Place = tuple[str | int, ...]
Domains = Mapping[str, tuple[Any, ...]]
"""By `Site.name`. None stands for leaving the field out."""


@dataclass(frozen=True)
class Site:
    """One field of one object in a setting's canonical form."""

    owner: str
    """`root`, `layer_loop`, `lm_head`, or a mechanism's type."""
    key: str
    place: Place
    field: Field
    value: Any
    """As written, else the default, else None where the default depends on other fields."""
    layers: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.owner}.{self.key}"

    @property
    def path(self) -> str:
        return path_text([*self.place, self.key])

    def describe(self, value: Any) -> str:
        where = f" in layers {','.join(map(str, self.layers))}" if self.layers else ""
        old, new = ("default" if v is None else json.dumps(v).strip('"') for v in (self.value, value))
        return f"{self.name.removeprefix('root.')} {old} -> {new}{where}"


def sites(setting: Setting) -> list[Site]:
    return [
        Site(
            owner,
            key,
            place,
            field,
            written.get(key, None if callable(field.default) else field.default),
            tuple(written.get("layers", ())),
        )
        for owner, place, written, fields in _objects(canonical(setting))
        for key, field in fields.items()
        if field.domain
    ]


def _objects(document: Json) -> Iterator[tuple[str, Place, Json, Fields]]:
    yield "root", (), document, {**ROOT, "norm": NORM}
    for index, operation in enumerate(document["forward"]):
        [(kind, written)] = operation.items()
        place = ("forward", index, kind)
        yield kind, place, written, {"layer_loop": LAYER_LOOP, "lm_head": LM_HEAD}.get(kind, {})
        for position, item in enumerate(written.get("body", ())):
            yield item["type"], (*place, "body", position), item, MECHANISMS[item["type"]].fields


def domains_around(setting: Setting) -> Domains:
    """Where `setting` has a value outside a field's own domain, the domain with that value in it.

    No move could lead back to such a value, so without this no move could leave it either.
    """
    widened: dict[str, tuple[Any, ...]] = {}
    for site in sites(setting):
        domain = widened.get(site.name, site.field.domain)
        if site.value not in domain:
            widened[site.name] = (*domain, site.value)
    return widened


def edited(setting: Setting, site: Site, value: Any, context: int) -> Setting | None:
    """None if the result is illegal. It is never repaired: that would change the walk's distribution."""
    document: Any = canonical(setting)
    written = document
    for step in site.place:
        written = written[step]
    written[site.key] = value
    if value is None:
        del written[site.key]
    if document.get("max_len") == context:
        del document["max_len"]  # the task put it there, and will again if positions stay learned
    try:
        return parse(document, context=context)
    except SettingError:
        return None
