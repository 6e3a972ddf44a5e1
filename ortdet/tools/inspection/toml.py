"""A reading as the text of a recipe, with every guess marked."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import TypeAdapter

from ortdet.converter.checks import unread_keys
from ortdet.graph.settings import Limit, Settings
from ortdet.heads.base import Head
from ortdet.recipe.draft import Draft, check, merge
from ortdet.recipe.schema import Recipe
from ortdet.tools.inspection.reading import Reading
from ortdet.tools.inspection.subject import Subject
from ortdet.tools.layout import printable

_WIDTH = 100
# Given the family, these follow from the outputs' shapes.
_MEASURED = {"predictions", "boxes", "scores", "heatmap", "landmarks", "deltas", "input"}
_MEASURED |= {"layout", "stride", "strides", "anchors_per_cell", "bins"}


def draft(subject: Subject, readings: Sequence[Reading]) -> str:
    """One reading is written out. Several are all commented out, so that none is picked."""
    lines = [
        '# Drafted by `ortdet inspect`. Check each line marked "guess" against the code that',
        "# trained or ran the model: a wrong one gives plausible, wrong boxes.",
        "",
    ]
    if labels := subject.stated.get("labels"):
        lines += _entry("labels", labels, "")
    else:
        lines.append('# labels = "names.txt"  # or a list, "coco" or "voc"')
    lines += _table("source", subject.source.model_dump(exclude_defaults=True), {})
    if not readings:
        problem = subject.obstacle or "The outputs fit none of the known layouts."
        lines += ["", *_comment(f"{problem} Write the [image] and [head] tables yourself.")]
    elif len(readings) == 1:
        lines += ["", *_comment(_heading(readings[0])), *_body(subject, readings[0])]
    else:
        advice = (
            f"The model does not decide between these {len(readings)} readings. Remove the first "
            '"# " from the lines of one. `ortdet inspect MODEL --probe PHOTO` draws them all.'
        )
        lines += ["", *_comment(advice)]
        for number, reading in enumerate(readings, 1):
            heading = _comment(f"Choice {number}. {_heading(reading)}", "##")
            lines += ["", *heading, *(f"# {line}" for line in _body(subject, reading) if line)]
    return "\n".join(lines) + "\n"


def stored(recipe: Draft) -> str:
    """The recipe that a converted file holds, such that converting it gives that file again."""
    if recipe["head"]["family"] != Head.model_fields["family"].default:
        recipe = _with_zeros(check(TypeAdapter(Recipe), recipe, "The stored recipe"), recipe)
    unread = unread_keys(recipe["image"]["resize"])
    image = {key: value for key, value in recipe["image"].items() if key not in unread}
    return "\n".join(_table("", {**recipe, "image": image}, {})).lstrip() + "\n"


def _with_zeros(settings: Settings, table: Draft) -> Draft:
    """`table` with 0 for each limit that is off. Left out, a default would take its place."""
    table = dict(table)
    for key, field in type(settings).model_fields.items():
        value = getattr(settings, key)
        if isinstance(value, Settings) and key in table:
            table[key] = _with_zeros(value, table[key])
        elif value is None and get_args(Limit)[-1] in field.metadata:
            table[key] = 0
    return table


def _heading(reading: Reading) -> str:
    return " ".join([f"{reading.title}: {reading.evidence}.", *reading.remarks])


def _body(subject: Subject, reading: Reading) -> Iterator[str]:
    stated = subject.stated
    guessed = merge({"image": {}}, reading.tables)
    if not stated.get("head"):
        # Left unsaid, the default resize mode would be a guess without a mark.
        guessed["image"] = {"size": list(subject.size), "resize": "stretch", **guessed["image"]}
    for table in ("image", "head", "select"):
        facts, guesses = stated["image"] if table == "image" else {}, guessed.get(table, {})
        marks = {key: value for key, value in guesses.items() if key not in facts}
        if facts or guesses:
            yield from _table(table, {**guesses, **facts}, marks)
    if stated.get("head"):
        yield ""
        yield f"# The model states its [head], of family {stated['head']['family']}."
    for key, what in reading.needs.items():
        yield from _comment(f"Still needed, {key}: {what}.")


def _table(name: str, table: Mapping[str, Any], guesses: Mapping[str, Any]) -> Iterator[str]:
    if name:
        yield from ("", f"[{name}]")
    for key, value in table.items():
        if value is not None and not isinstance(value, Mapping):
            shown = name.startswith("head") and (
                key in _MEASURED or (key, value) == ("activation", "none")
            )
            yield from _entry(key, value, " # guess" if key in guesses and not shown else "")
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from _table(f"{name}.{_key(key)}".lstrip("."), value, guesses.get(key, {}))


def _entry(key: str, value: Any, mark: str) -> list[str]:
    line = f"{_key(key)} = {_value(value)}{mark}"
    if len(line) <= _WIDTH or not isinstance(value, list | tuple):
        return [line]
    return [f"{_key(key)} = [{mark}", *(f"    {_value(item)}," for item in value), "]"]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_key(k)} = {_value(v)}" for k, v in value.items() if v is not None)
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):
        return '"' + "".join(map(_character, value)) + '"'
    return json.dumps(value)


def _character(character: str) -> str:
    if character.isprintable() and character not in '"\\':
        return character
    return f"\\{character}" if character in '"\\' else f"\\U{ord(character):08x}"


def _comment(text: str, mark: str = "#") -> list[str]:
    return [f"{mark} {line}" for line in textwrap.wrap(printable(text), _WIDTH - 5)]
