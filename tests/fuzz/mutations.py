"""Small random changes to text, of the kinds that a hand or a script makes."""

import random
import re

_TOKEN = re.compile(r'"[^"\n]*"|[%@$]?[\w.]+|\S')
_NUMBERS = [
    "0",
    "1",
    "-1",
    "2",
    "3",
    "7",
    "33",
    "257",
    "65537",
    str(2**31),
    str(2**32),
    str(2**63 - 1),
    "9" * 20,
]
_ODD = [
    "",
    "1e999",
    "0.5",
    "nan",
    "none",
    "true",
    "null",
    "é",
    "²",
    "\0",
    "\\",
    '""',
    "[]",
    "{}",
    *'"{}[](),=:-*',
]


def _look(word):
    return word[0].isdigit(), word[0] in '%@$"', "." in word, word[0].isalpha(), len(word) < 3


def _change_token(text, chooser):
    tokens = list(_TOKEN.finditer(text))
    old = chooser.choice(
        [token for token in tokens if token[0][-1].isalnum() or chooser.random() < 0.2] or tokens
    )
    alike = [token[0] for token in tokens if _look(token[0]) == _look(old[0])]
    pool = chooser.choices(
        [alike, _NUMBERS, _ODD, [old[0] * 2000]], [12, 12 if old[0].isdigit() else 1, 3, 0.2]
    )
    return text[: old.start()] + chooser.choice(pool[0]) + text[old.end() :]


def _change_everywhere(text, chooser):
    """A size or a type that changes throughout leaves the text consistent, and so gets further."""
    pattern, pool = chooser.choice(
        [(r"\b\d+\b", _NUMBERS), (r"\b(?:b?f|[iu])\d+\b", ["f16", "f64", "i8", "i64"])]
    )
    old = chooser.choice(re.findall(pattern, text) or ["0"])
    return re.sub(rf"\b{old}\b", chooser.choice(pool), text)


def _move_piece(text, chooser):
    pieces = text.splitlines(keepends=True) if text.count("\n") > 2 else re.split(r"(?<=[,)}] )|(?<=,)", text)
    piece = pieces[place := chooser.randrange(len(pieces))]
    if chooser.random() < 0.7:
        del pieces[place]
    if chooser.random() < 0.6:
        pieces.insert(max(place + chooser.randint(-3, 3), 0), piece)
    return "".join(pieces)


def _cut(text, chooser):
    return text[: chooser.randrange(len(text))]


def mutated(text, seed):
    chooser = random.Random(seed)
    for _ in range(chooser.choice([1, 1, 1, 2])):
        change = chooser.choices([_change_token, _change_everywhere, _move_piece, _cut], [24, 5, 6, 1])[0]
        text = change(text, chooser) if text.strip() else text
    return text
