import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.tables import QUICK, TINY, correlated, hide
from vadfast.report import make_report
from vadfast.report.profile import COVERAGE_DRAWS, LEVELS, covered
from vadfast.sources.inputs import open_source
from vadfast.sources.schema_inference import with_inferred_schema

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:these columns are passed through")


def parse(report):
    """The page's body, which fails to parse unless every tag is closed and all text is escaped."""
    assert not re.search(r"\b(nan|inf)\b", report.html)
    return ElementTree.fromstring(report.html[report.html.index("<body>") : -len("</html>\n")])


def section(report, name):
    return parse(report).find(f".//section[@id='{name}']")


def text(element):
    return " ".join(element.itertext())


def rows(element):
    """A section's tables: the text of each row's cells, by its name."""
    cells = [["".join(cell.itertext()) for cell in row] for row in element.iterfind(".//tbody/tr")]
    return {row[0]: row[1:] for row in cells}


def figures(element):
    return {figure.find(".//b").text: figure for figure in element.iter("figure")}


def labels(figure):
    return [label.text for label in figure.iter("text")]


def stand_in(X, history=None, calls=None):
    """The report of a model that fills gaps with observed cells of their column, at random."""
    table, random = with_inferred_schema(open_source(X).whole()), np.random.default_rng(0)
    pools = [column[~np.isnan(column)] for column in table.read(slice(5000)).T]

    def draw_rows(values, known, draws):
        if calls is not None:
            calls.append((values, known))
        drawn = np.stack([random.choice(pool, (draws, len(values))) for pool in pools], axis=2)
        return np.where(np.isnan(values), drawn, values)

    names = ("held_out_rmse", "column_mean_rmse", "held_out_error_rate", "column_mode_error_rate")
    blank = dict.fromkeys(names, np.full(X.shape[1], np.nan)) | {"held_out_epoch": [], "held_out_loss": []}
    return make_report(table, {"loss": [2.0, 1.0], **blank, **(history or {})}, draw_rows, "a stand-in")


@pytest.fixture(scope="module")
def survey():
    values = correlated(600, 4, noise=0.3)
    X = pd.DataFrame(
        {
            "id": np.arange(600),
            "colour": np.where(values[:, 0] > 0, "red", "blue"),
            "score": values[:, 1],
            "visits": np.round(10 + 2 * values[:, 2]),
            "seen": pd.Timestamp("2015-06-01") + pd.to_timedelta(np.round(300 * values[:, 3]), "D"),
        }
    )
    X = X.mask(np.random.default_rng(0).random(X.shape) < [0, 0.1, 0.2, 0, 0.3])
    model = vadfast.fit(X, **QUICK)
    return X, model, model.report(X)


def test_the_overview_gives_each_columns_kind_and_gaps(survey):
    X, _, report = survey
    overview, gaps = section(report, "overview"), X.isna().sum()
    assert {name: cells[:2] for name, cells in rows(overview).items()} == {
        "id": ["passed through", ""],
        "colour": ["category (2)", str(gaps["colour"])],
        "score": ["number", str(gaps["score"])],
        "visits": ["integer", "0"],
        "seen": ["date", str(gaps["seen"])],
    }
    facts = [fact.text for fact in overview.iter("b")]
    assert facts[:3] == ["600", "4 of 5", str(gaps.sum())]
    assert facts[3:] == [f"{gaps.sum() / 2400:.0%}", f"{len(X.dropna()) / 600:.0%}"]


def test_errors_are_those_of_the_history_in_the_columns_units(survey):
    _, model, report = survey
    table, history = rows(section(report, "held-out-error")), model.history
    rates = history["held_out_error_rate"][1], history["column_mode_error_rate"][1]
    assert table["colour"][:3] == [f"{rates[0]:.0%}", f"{rates[1]:.0%}", f"{rates[0] / rates[1]:.2f}"]
    assert float(table["score"][0]) == pytest.approx(history["held_out_rmse"][2], rel=0.01)
    assert table["seen"][1] == f"{history['column_mean_rmse'][4] / 86400:.0f} days"


def test_a_real_models_charts_and_coverage(survey):
    X, _, report = survey
    charts = figures(section(report, "distributions"))
    assert list(charts) == ["seen", "score", "colour"]
    assert labels(charts["seen"]) == ["2013", "2015", "2017"]
    assert labels(charts["colour"])[:2] == ["blue", f"{(X['colour'].dropna() == 'blue').mean():.0%}"]
    cells, *shares, _ = rows(section(report, "coverage"))["All columns"]
    assert int(cells) == pytest.approx(204, abs=40)
    assert [int(share[:-1]) / 100 for share in shares] == pytest.approx(LEVELS, abs=0.1)


def test_it_is_one_repeatable_file_that_needs_nothing_else(survey, tmp_path):
    X, model, report = survey
    report.save(tmp_path / "report.html")
    assert [path.read_text("utf-8") for path in tmp_path.iterdir()] == [model.report(X).html]
    assert not re.search(r'<script|<link|<img|src=|url\(|@import|http|href="[^#]', report.html)


def test_a_notebook_gets_it_in_a_frame_of_its_own(survey):
    frame = ElementTree.fromstring(survey[2]._repr_html_())
    assert (frame.tag, len(frame)) == ("iframe", 0)
    assert frame.get("srcdoc").endswith(survey[2].html.partition("<head>")[2].replace("\n", " "))


def test_users_text_stays_text():
    names = ["<script>", 'a"; DROP TABLE t', "</svg>&amp;é"]
    X = pd.DataFrame({names[0]: [*names, None] * 10, names[1]: [1.5, None] * 20, names[2]: [[1]] * 40})
    report = stand_in(X)
    assert "<script" not in report.html + report._repr_html_()
    assert list(rows(section(report, "overview"))) == names
    assert set(labels(figures(section(report, "distributions"))["<script>"])[::3]) == set(names)


@pytest.mark.parametrize(
    ("make", "categorical"),
    [
        (lambda random, shape: random.standard_normal(shape), False),
        (lambda random, shape: random.poisson(0.4, shape), False),
        (lambda random, shape: random.choice(4, shape, p=[0.2, 0.6, 0.15, 0.05]), True),
    ],
)
def test_coverage_has_no_bias_from_few_draws_or_ties(make, categorical):
    cells = make(np.random.default_rng(0), (1 + COVERAGE_DRAWS, 20_000))
    assert covered(cells[0], cells[1:], categorical).mean(1) == pytest.approx(LEVELS, abs=0.01)


def test_coverage_shows_draws_that_are_too_sure():
    cells = np.random.default_rng(0).standard_normal((1 + COVERAGE_DRAWS, 20_000))
    assert covered(cells[0], cells[1:] / 2, False).mean(1) == pytest.approx(
        [0.27, 0.49, 0.61, 0.70], abs=0.02
    )
    assert covered(cells[0] > 0.5, cells[1:] > 9, True).mean(1)[2] == pytest.approx(0.69 * 0.9, abs=0.02)


def test_the_model_is_told_the_rows_as_they_stood():
    X, calls = hide(correlated(1000)), []
    stand_in(X, calls=calls)
    values, known = calls[-1]
    assert {row.tobytes() for row in known} <= {row.tobytes() for row in X}
    assert (np.isnan(values) & ~np.isnan(known)).sum() / (~np.isnan(X)).sum() == pytest.approx(0.1, abs=0.02)


def test_the_pattern_shows_an_outage_and_columns_that_go_missing_together():
    X = correlated(1000, 3)
    X[200:300, 0] = X[::4, 1:] = np.nan
    strips = {
        row[0].text: [[path.get("d") for path in cell.iter("path")] for cell in row[1:]]
        for row in section(stand_in(X), "pattern-of-gaps").iterfind(".//tbody/tr")
    }
    assert strips["0"][0] == ["M20 1h10"]
    assert strips["1"][1] == strips["2"][1] == ["M0 1h25"]


def test_a_wild_cell_does_not_set_the_axis():
    X = np.r_[np.linspace(0, 8, 20), 1e12, np.nan][:, None]
    chart = figures(section(stand_in(X), "distributions"))["0"]
    assert labels(chart) == ["0", "2", "4", "6", "8"]
    assert "Off the scale: 5% observed" in text(chart)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.date_range("2020-01-10", "2020-04-20"), ["2020-02", "2020-03", "2020-04"]),
        (pd.date_range("2020-01-10 08:10", periods=200, freq="min"), ["09:00", "10:00", "11:00"]),
        (pd.date_range("2020-01-10", periods=24, freq="h").time, ["00:00", "08:00", "16:00"]),
        (pd.to_timedelta(np.arange(13), "h"), ["0 h", "5 h", "10 h"]),
        ([0, 1] * 9, ["0", "1"]),
        (np.linspace(1.7e9, 1.7e9 + 4.5, 9), ["1,700,000,000", "1,700,000,002", "1,700,000,004"]),
        (np.linspace(0, 4.5e-9, 9), ["0", "1e-09", "2e-09", "3e-09", "4e-09"]),
    ],
)
def test_axes_are_readable(values, expected):
    X = pd.DataFrame({"a": values}).reindex(range(len(values) + 1))
    assert labels(figures(section(stand_in(X), "distributions"))["a"]) == expected


def test_rare_categories_share_a_bar():
    X = pd.DataFrame({"a": [*"abcdefg"] * 20 + [*"uvwxyz"] * 2 + [None] * 200})
    shown = labels(figures(section(stand_in(X), "distributions"))["a"])
    assert (shown[::3], shown[-2]) == ([*"abcdefg", "(6 others)"], "8%")


@pytest.mark.filterwarnings("ignore:X has no observed cell")
@pytest.mark.parametrize(
    ("X", "says"),
    [
        (correlated(30), "No modelled column has a gap"),
        (np.array([[1.0, 2.0]]), "Too few cells vary"),
        (np.array([[7.0, 0.0, 1e300]] * 40 + [[np.nan] * 3]), "Too few cells vary"),
        (np.c_[correlated(30), np.full(30, np.nan)], "stays missing"),
        (pd.DataFrame({"a": ["x", "y", None] * 30, "b": [True, None, False] * 30}), "Wrong categories"),
    ],
)
def test_degenerate_tables(X, says):
    assert says in text(parse(vadfast.fit(X, **TINY).report(X)))


def test_new_rows_with_a_mask_that_hides_whole_columns(survey):
    X, model, _ = survey
    report = model.report(X[:5], np.zeros((5, 5), bool))
    assert rows(section(report, "overview"))["visits"][:3] == ["integer", "5", "100%"]
    assert len(figures(section(report, "distributions"))) == 4


@pytest.mark.parametrize("shape", [(2_000_000, 3), (1000, 1200)])
def test_a_large_table_costs_the_model_and_the_page_little(shape):
    X, calls = np.random.default_rng(0).random(shape, np.float32), []
    X[:, 1:][X[:, 1:] < 0.2] = np.nan
    X[[5, 900], 0] = np.nan
    report = stand_in(X, {"loss": list(1 / np.arange(1, 50_000))}, calls)
    assert len(report.html) < 800_000
    assert sum(len(values) for values, _ in calls) < min(6000, 1e6 / shape[1])
    assert rows(section(report, "overview"))["0"][1] == "2"
    charts = figures(section(report, "distributions"))
    assert sorted(charts) == ["0", "1", "2"] if shape[1] == 3 else len(charts) == 100
