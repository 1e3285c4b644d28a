import math

import pytest
import torch

from vadfast.data.schema import Column, Schema
from vadfast.rules.parser import parse

NAN = math.nan
SCHEMA = Schema(
    (
        Column("age", "integer"),
        Column("net pay", "number"),
        Column("seen", "date", step=86400, storage="date32[day]"),
        Column("sex", "category", ("f", "m", "a`b")),
        Column("level", "category", ("1", "02", "9")),
        Column("owner", "boolean", (False, True)),
        Column("name", "passthrough"),
    ),
    named=True,
)
ROWS = torch.tensor(
    [[30, 2.5, 86400 * 366, 0, 1, 1], [10, NAN, 0, 1, 2, 0], [NAN, -4, NAN, NAN, NAN, NAN]],
    dtype=torch.float64,
)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("net pay", [2.5, NAN, -4]),
        ("-`net pay` * 2 + age // 4 % 5 ** 1", [-3, NAN, NAN]),
        ("sex == 'f' and age >= 20", [1, 0, NAN]),
        ("sex != 'a`b'", [1, 1, NAN]),
        ("age > 20 and `net pay` > 0", [1, 0, 0]),
        ("age > 20 or `net pay` < 0", [1, NAN, 1]),
        ("not owner", [0, 1, NAN]),
        ("owner == True\n and 18 <= age < 65", [1, 0, NAN]),
        ("level in (2, 3)", [1, 0, NAN]),
        ("level == '02'", [1, 0, NAN]),
        ("sex not in ['m']", [1, 0, NAN]),
        ("seen >= '1971-01-01'", [1, 0, NAN]),
        ("year(seen) + (seen - '1970-01-01') / days(1)", [1971 + 366, 1970, NAN]),
        ("max(age, 20) + min(abs(-1), sqrt(9), 2) + round(0.26, 1)", [31.3, 21.3, NAN]),
        ("1 if owner else age", [1, 10, NAN]),
        ("9 ** 9 ** 9 ** 9", [math.inf] * 3),
    ],
)
def test_values(text, values):
    assert parse(text, SCHEMA, "rule").node(ROWS.numpy()).tolist() == pytest.approx(values, nan_ok=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("agee > 1", "names column 'agee'"),
        ("sex == f", "Put text in quotes"),
        ("sex == 'F'", "categories are 'f', 'm'"),
        ("sex > 'f'", "treats text as a number"),
        ("age == 'old'", "treats text as a number"),
        ("age = 3", "== for equality"),
        ("name == 'a'", "passed through"),
        ("seen > 'May'", "where a date belongs"),
        ("sex and owner", "where a condition belongs"),
        ("(age > 1) & owner", "which a rule cannot"),
        ("age.real", "backticks"),
        ("__import__('os')", "which a rule cannot"),
        ("[x for x in age]", "which a rule cannot"),
        ("age is None", "which a rule cannot"),
        ("log(age, 2)", "wrong number of arguments"),
        ("age" + "+1" * 4000, "limit of 1,000 terms"),
        ("1" * 20_000, "limit of 10,000"),
        ("", "which a rule cannot"),
    ],
    ids=lambda value: value[:20],
)
def test_errors(text, message):
    with pytest.raises(ValueError, match=f"^rule .*{message}"):
        parse(text, SCHEMA, "rule")
