"""A schedule as it is written: a list of actions, such as `tile(j, register 4, vector 16)`.

This is only the form. `passes.schedule` says what each verb means, and checks it against a kernel.
"""

from __future__ import annotations

from typing import NamedTuple

Phrase = tuple[str | int, ...]
"""One argument: words and numbers."""


class Action(NamedTuple):
    verb: str
    arguments: tuple[Phrase, ...]

    @staticmethod
    def of(verb: str, *arguments: object) -> Action:
        """The action whose arguments read as `arguments` print."""
        phrases = (str(argument).split() for argument in arguments)
        return Action(verb, tuple(tuple(int(w) if w.isdigit() else w for w in words) for words in phrases))

    def __str__(self) -> str:
        return f"{self.verb}({', '.join(' '.join(map(str, phrase)) for phrase in self.arguments)})"
