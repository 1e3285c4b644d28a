"""What a column's name says of it."""

import re

_ID_WORDS = {"id", "uid", "uuid", "guid"}
_PEOPLE_WORDS = {
    "patient",
    "person",
    "subject",
    "participant",
    "respondent",
    "email",
    "mrn",
    "ssn",
    "surname",
    "phone",
}
_SAVED_INDEX = r"Unnamed: 0|__index_level_\d+__"  # what pandas calls its index in a CSV or Arrow file


def words_of(name: str) -> list[str]:
    """They end at anything but a letter, and where the case changes: user_id, PassengerId, IDNumber."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]


def names_identifier(name: str) -> bool:
    words = words_of(name)
    return bool(_ID_WORDS.intersection(words[:1] + words[-1:]) or re.fullmatch(_SAVED_INDEX, name))


def names_people(name: str) -> bool:
    """Whether its values may stand for people."""
    return names_identifier(name) or bool(_PEOPLE_WORDS.intersection(words_of(name)))
