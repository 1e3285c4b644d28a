"""The user's rules hold whatever their form, and a row that cannot meet them is counted."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vadfast
from tests.tables import QUICK, TINY
from vadfast.data.schema import Schema
from vadfast.rules.formulas import Formula
from vadfast.rules.parser import parse

ROWS = 400


def results(model, table, n=3):
    return [model.impute(table), *model.draw(table, n=n)]


@pytest.mark.parametrize(
    "condition",
    [
        "wage == 0",
        "1000 <= wage <= 1500",
        "1000 < wage < 1000.5",
        "wage != 0",
        "wage == 0 or wage > 5000",
        "wage in [750.25, 4000]",
        "not (500 < wage < 4000)",
        "abs(wage - 2000) > 1900",
        "wage % 100 < 1",
        "log(wage + 1) > 8.5 and hours < 10",
        "wage / (hours + 1) > 300",
        "hours == 40 and (job == 'b' or wage < 100)",
        "wage + 100 * hours == 5000",
    ],
)
def test_an_observed_answer_makes_its_condition_hold(condition):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"wage": random.gamma(3, 700, ROWS) * (random.random(ROWS) < 0.8)})
    table = table.assign(hours=random.integers(0, 60, ROWS), job=random.choice(list("abc"), ROWS), y=np.nan)
    table.loc[:59, ["wage", "hours", "job", "y"]] = [np.nan, np.nan, None, 0]
    table.loc[:59, "y"] = random.normal(size=60)
    for filled in results(vadfast.fit(table, where={"y": condition}, **TINY), table):
        holds = filled.eval(condition.replace("== 5000", "- 5000 < 1e-9"))
        assert holds[:60].all()


def test_draws_spread_over_what_a_condition_allows():
    random = np.random.default_rng(0)
    income = random.normal(1200, 600, 2000)
    is_asked = (income >= 1000) & (income <= 1500)
    table = pd.DataFrame({"income": income, "y": np.where(is_asked, random.normal(size=2000), np.nan)})
    lost = is_asked & (random.random(2000) < 0.3)
    table.loc[lost, "income"] = np.nan
    model = vadfast.fit(table, where={"y": "1000 <= income <= 1500"}, **QUICK)
    drawn = pd.concat(each[lost] for each in model.draw(table, n=10))["income"]
    shares = np.histogram(drawn, 5, (1000, 1500))[0] / len(drawn)
    np.testing.assert_allclose(shares, 0.2, atol=0.06)


def test_sixty_skip_rules_all_hold():
    random = np.random.default_rng(0)
    filters = random.random((500, 60)) < 0.4
    columns = {f"ask{i}": np.where(each, "yes", "no") for i, each in enumerate(filters.T)}
    columns |= {
        f"then{i}": np.where(each, random.normal(size=500), np.nan) for i, each in enumerate(filters.T)
    }
    table = pd.DataFrame(columns).mask(random.random((500, 120)) < 0.3)
    model = vadfast.fit(table, where={f"then{i}": f"ask{i} == 'yes'" for i in range(60)}, **TINY)
    for filled in results(model, table, 1):
        np.testing.assert_array_equal(filled.iloc[:, :60] == "yes", filled.iloc[:, 60:].notna())


@pytest.mark.parametrize(
    "formula",
    [
        "a / (a + b)",
        "a * b",
        "a ** b",
        "(a - b) ** 2",
        "sqrt(a) + exp(-b)",
        "a if a > b else 2 * b",
        "a * (9 - a) + b",
    ],
)
def test_an_observed_result_is_met_by_its_inputs(formula):
    table = pd.DataFrame(np.random.default_rng(0).uniform(1.1, 3, (200, 2)), columns=["a", "b"])
    value = parse(formula.replace("a", "x0").replace("b", "x1"), Schema.of_numbers(2), "formula").node
    table = table.assign(c=value(table.to_numpy())).mask(np.random.default_rng(1).random((200, 3)) < 0.3)
    for filled in results(vadfast.fit(table, derived={"c": formula}, **TINY), table, 2):
        np.testing.assert_allclose(filled["c"], value(filled[["a", "b"]].to_numpy()), rtol=1e-7, atol=1e-9)


@pytest.fixture(scope="module")
def births():
    random = np.random.default_rng(0)
    pregnancies = random.integers(0, 6, ROWS)
    table = pd.DataFrame({"preg": pregnancies, "kids": random.binomial(pregnancies, 0.8)})
    return table, vadfast.fit(table, bounds={"kids": (0, "preg"), "preg": (None, 20)}, **TINY)


def test_the_users_rule_wins_over_an_inferred_range(births):
    with pytest.warns(vadfast.DriftWarning):
        tables = results(births[1], pd.DataFrame({"preg": [np.nan], "kids": [9]}))
    for filled in tables:
        assert 9 <= filled["preg"][0] <= 20


@pytest.mark.filterwarnings("ignore::vadfast.DriftWarning")
def test_a_row_that_cannot_meet_its_rules_is_counted(births):
    rows = pd.DataFrame({"preg": np.nan, "kids": [25, 30, 2]})
    for call in (births[1].impute, lambda rows: births[1].draw(rows, n=3)[0]):
        with pytest.warns(UserWarning, match="no fills were found .* 2 break the upper bound of 'kids'$"):
            assert call(rows)["preg"].between(0, 20).all()


def test_a_dict_has_none_where_a_question_was_not_asked():
    random = np.random.default_rng(0)
    age = random.integers(5, 60, 200)
    table = pd.DataFrame({"age": age, "pay": np.where(age >= 16, random.normal(size=200), np.nan)})
    model = vadfast.fit(table, where={"pay": "age >= 16"}, **TINY)
    assert model.impute({"age": 7}) == {"age": 7, "pay": None}
    assert model.impute([{"age": 7}, {"age": 30}])[0] == {"age": 7, "pay": None}


def test_an_expression_grows_with_its_length():
    nested = "x0"
    for _ in range(25):
        nested = f"0 < ({nested}) < 9"
    assert len(parse(nested, Schema.of_numbers(1), "rule").node.nodes) < 200
    total = parse("+".join(f"x{i}" for i in range(600)), Schema.of_numbers(600), "rule").node
    assert total(np.ones((1, 600))).tolist() == [600]
    for depth in (60, 300):
        with pytest.raises(ValueError, match="50 levels of nesting"):
            parse("abs(" * depth + "x0" + ")" * depth, Schema.of_numbers(1), "rule")


NUMBERS = st.recursive(
    st.sampled_from(["x0", "x1", "x2", "0", "2", "-1.5"]),
    lambda inner: st.one_of(
        st.builds(
            "({} {} {})".format, inner, st.sampled_from([*"+-*/%<>", "//", "==", "!=", "and", "or"]), inner
        ),
        st.builds(
            "{}({})".format, st.sampled_from(["abs", "sqrt", "log", "exp", "floor", "ceil", "round"]), inner
        ),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
        st.builds("({} ** {})".format, inner, st.sampled_from(["2", "3", "0.5", "-1", "x1"])),
        st.builds("({} if {} else {})".format, inner, inner, inner),
    ),
    max_leaves=6,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(NUMBERS, st.sampled_from(["<", "<=", ">", "!="]), NUMBERS)
def test_narrowing_never_loses_a_solution(left, test, right):
    condition = parse(f"{left} {test} {right}", Schema.of_numbers(3), "rule").node
    random = np.random.default_rng(0)
    rows = random.integers(-12, 13, (500, 3)) / 4
    low, high = (rows + side * random.choice([0, 0.5, 3, np.inf], rows.shape) for side in (-1, 1))
    with np.errstate(all="ignore"):
        is_defined = np.all([np.isfinite(each(rows)) for each in condition.nodes], axis=0)
        fails, asked = Formula(condition).narrowed(lambda column: (low[:, column], high[:, column]), None)
    solves = is_defined & (condition(rows) == 1)
    assert not (fails & solves).any()
    for column, (least, most) in asked.items():
        assert not (solves & ((rows[:, column] < least - 1e-9) | (rows[:, column] > most + 1e-9))).any()
