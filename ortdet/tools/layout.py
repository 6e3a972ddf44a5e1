"""Reports of a few lines for the terminal."""

import sys
from collections.abc import Mapping, Sequence


def show(text: str) -> None:
    """Print a report. Letters that standard output's encoding lacks are escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def laid_out(title: str, rows: Mapping[str, Sequence[str]]) -> str:
    """The title, then each heading beside its lines."""
    lines = [
        f"  {heading * (index == 0):<10}{text}"
        for heading, texts in rows.items()
        for index, text in enumerate(texts)
    ]
    return "\n".join(map(printable, [title, *lines]))


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def some(names: Sequence[str], shown: int = 5) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
