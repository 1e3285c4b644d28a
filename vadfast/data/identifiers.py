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
# Beside other words, as in "customer_type", these seldom name anyone.
_ROLE_WORDS = {"customer", "client", "user", "employee", "student", "pupil", "member"}
_LABEL_WORDS = {"name", "no", "number", "code"}
LEAST_PEOPLE = 20  # with fewer values, a column such as "student" is more likely to hold answers
_SAVED_INDEX = r"Unnamed: 0|__index_level_\d+__"  # what pandas calls its index in a CSV or Arrow file


def words_of(name: str) -> list[str]:
    """They end at anything but a letter, and where the case changes: user_id, PassengerId, IDNumber."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]


def names_identifier(name: str) -> bool:
    words = words_of(name)
    return bool(_ID_WORDS.intersection(words[:1] + words[-1:]) or re.fullmatch(_SAVED_INDEX, name))


def names_people(name: str) -> bool:
    """Whether its values may stand for people."""
    return names_identifier(name) or names_a_person(name) or bool(_PEOPLE_WORDS.intersection(words_of(name)))


def names_a_person(name: str) -> bool:
    """Whether it says nothing else: ID, patient_id or "Customer name", but not store_id or patient_ward."""
    words = set(words_of(name)) - _LABEL_WORDS
    return bool(words) and words <= _ID_WORDS | _PEOPLE_WORDS | _ROLE_WORDS
