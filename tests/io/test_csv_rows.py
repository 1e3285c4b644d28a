"""Rows of text that are not plain data: labels, summaries, R's header, and rows that are very long."""

import pytest

from tests.io.filling import impute
from vadfast.data import batches

PEOPLE = "".join(
    f"{city},{age},{score}\n"
    for city, age, score in [("Nice", 26, 2.5), ("Lyon", "", 3.5), ("Nice", 49, 1.5), ("Lyon", 31, 4.5)]
)
ANSWERS = "Agree,Yes,Red\nDisagree,No,\nAgree,No,Blue\nDisagree,Yes,Red\nAgree,Yes,Blue\n"
QUESTIONS = "Do you agree?,Do you drive?,Your colour\n"
IMPORT_IDS = ",".join(f'"{{""ImportId"":""QID{number}""}}"' for number in range(3)) + "\n"


@pytest.mark.parametrize(
    ("header", "labels", "data", "count"),
    [
        ("Q1,Q2,Q3\n", "Where do you live?,Your age,Your score\n" + IMPORT_IDS, PEOPLE, 2),
        ("city,age,score\n", ",years,%\n", PEOPLE, 1),
        ("city,age,score\n", ",years,\n", PEOPLE, 1),
        ("a,b,c\n", ",,kg\n", "1,2,3\n4,5,6\n", 1),
        ("Q1,Q2,Q3\n", QUESTIONS + IMPORT_IDS, ANSWERS, 2),
        ("Q1,Q2,Q3\n", QUESTIONS, ANSWERS, 1),
        ("Q1,Q2,Q3\n", "Opinion,Driver,Colour\n", ANSWERS * 4, 1),
        ("Q1,Q2,Q3\n", "Opinion,Driver,Colour\n", ANSWERS * 5000, 1),
        ("id,Agree?,Pets,\n", ",Response,Cat,Dog\n", "1,Yes,Cat,\n2,No,,Dog\n3,No,Cat,Dog\n" * 4, 1),
        ("id,Pets,,,,\n", ",Cat,Dog,Fish,Rat,Hen\n", "1,Cat,,Fish,Rat,\n2,,Dog,,,Hen\n" * 6, 1),
    ],
    ids=lambda each: str(each)[:16],
)
def test_rows_of_labels_need_the_flag_and_are_kept(read, fill, header, labels, data, count):
    text, lines = header + labels + data, "line 2 looks" if count == 1 else "lines 2 to 3 look"
    with pytest.raises(ValueError, match=rf"{lines} like labels.* in column .*--label-rows {count} "):
        read(text)
    source = read(text, label_rows=count)
    assert (source.table, source.header_rows) == (read(header + data, skip=0).table, 1 + count)
    assert fill(source, {}).decode() == text


def test_labels_can_be_called_data(read):
    source = read("Q1,Q2,Q3\n" + QUESTIONS + ANSWERS, label_rows=0)
    assert source.table["Q3"][0].as_py() == "Your colour"


def test_rows_of_labels_can_span_blocks(read, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_CELLS", 1)
    monkeypatch.setattr(batches, "LEAST_BATCH_ROWS", 1)
    assert read("Q1,Q2,Q3\n" + QUESTIONS + IMPORT_IDS + ANSWERS, label_rows=2).rows == 5


@pytest.mark.parametrize(
    "text",
    [
        "Q1,Q2,Q3\nUnsure,Yes,Red\n" + ANSWERS * 200,
        "Q1,Q2,Q3\nUnsure,,\n" + ANSWERS * 200,
        "city,age,score\nRome,,\n" + PEOPLE * 2,
        "name,note\n" + "".join(f"name {row}x,note {row}x\n" for row in range(500)),
    ],
    ids=["rare answer", "rare answer alone", "new city", "free text"],
)
def test_an_unusual_first_row_is_data(read, text):
    assert read(text).rows == text.count("\n") - 1


@pytest.mark.parametrize(
    "summary",
    [
        "Average,35.3,3.0\n",
        "MEAN:,35.3,\n",
        "Average age,35.3,-\n",
        ",Median,3.0\n",
        "Subtotal,106,12.0\nGrand Total,106,12.0\n",
        ",,\nMax,49,4.5\n",
        "Min,26,1.5\nMax,49,4.5\n",
        "N,3,4\nMean,35.3,3.0\nSD,12.1,#DIV/0!\n,,\n",
        "count,3,4\nmean,35.3,3\nstd,12.1,1.3\nmin,26,1.5\n25%,28.5,2.2\nmax,49,4.5\n",
    ],
)
def test_rows_of_summaries_are_not_data(read, fill, summary):
    text = "city,age,score\n" + PEOPLE + summary
    with pytest.warns(
        UserWarning, match=r"lines? [67] .*totals or other summaries.*--summary-rows"
    ) as caught:
        source = read(text)
    assert (len(caught), source.table["age"].to_pylist()) == (1, [26, None, 49, 31])
    assert fill(source, {"age": 40, "score": 9.0}).decode() == text.replace("Lyon,,", "Lyon,40,")


@pytest.mark.parametrize(
    "text",
    [
        "rating,n\nAverage,1\nTop,2\nTop,3\nAverage,4\n",
        "rating,n\nGood,1\nPoor,2\nGood,3\nAverage,4\n",
        "name,size,n\nAnn,Big,1\nBob,Small,2\nCy,Big,3\nDi,Average,4\n",
        "name,n\nAnn,1\nBob,2\nCy,3\nMax,4\n",
        "film,n\nUp,1\nJaws,2\nRocky,3\nTotal Recall,4\n",
        "of,n\ncount,1\nmean,2\nstd,3\nmedian,4\n",
    ],
)
def test_a_category_with_the_name_of_a_summary_is_data(read, text):
    assert read(text).table["n"].to_pylist() == [1, 2, 3, 4]


@pytest.mark.parametrize("spacer", [",\n", "\n", "\r\n"])
@pytest.mark.parametrize("block_rows", [1, 1000])
def test_a_spacer_tells_the_summary_from_the_rating(read, monkeypatch, spacer, block_rows):
    monkeypatch.setattr("vadfast.io.csv.blocks.batch_rows", lambda columns: block_rows)
    monkeypatch.setattr("vadfast.io.csv.blocks._CELL_LETTERS", 1)
    text = "rating,n\nAverage,1\nGood,2\nAverage,3\n"
    with pytest.warns(UserWarning, match="line 6 holds totals"):
        assert read(text + spacer + "Average,2\n").table["n"].to_pylist() == [1, 2, 3]
    assert read(text + "\nGood,4\nAverage,5\n").table["n"].to_pylist() == [1, 2, 3, 4, 5]


def test_the_flag_says_how_many_rows_are_summaries(read):
    text = "city,age,score\n" + PEOPLE
    assert read(text + "Average,35,3.0\n", summary_rows=0).rows == 5
    assert read(text + ",,\nMittel,35.3,3.0\n,,\nQuelle,wir,\n", summary_rows=2).table == read(text).table
    with pytest.raises(ValueError, match="leaves no row"):
        read(text, summary_rows=4)


def test_subtotals_inside_the_table_get_a_warning(read):
    with pytest.warns(UserWarning, match="line 6 holds subtotals inside the table"):
        read("city,age,score\n" + PEOPLE + "Subtotal,106,12.0\n" + PEOPLE)


@pytest.mark.parametrize("delimiter", "\t, ;")
@pytest.mark.parametrize("quote", ['"', ""])
def test_row_names_from_r_are_passed_through(read, fill, delimiter, quote):
    text = "'city'|'age'\n'1'|'Nice'|26\n'2'|'Lyon'|NA\n'7'|'Nice'|49\n".replace("'", quote)
    source = read(text := text.replace("|", delimiter))
    table = {"Unnamed: 0": ["1", "2", "7"], "city": ["Nice", "Lyon", "Nice"], "age": [26, None, 49]}
    assert (source.table.to_pydict(), source.header_rows) == (table, 1)
    assert fill(source, {"age": 30}).decode() == text.replace("NA", "30")


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ('"x"\n"1" 5\n"2" 6\n', {"Unnamed: 0": ["1", "2"], "x": [5, 6]}),
        ('"a b" "x"\n"Fiat, 128" 1.5 5\n', {"Unnamed: 0": ["Fiat, 128"], "a b": [1.5], "x": [5]}),
        ('"a" "x"\n"p q" 5\n"r" 6\n', {"a": ["p q", "r"], "x": [5, 6]}),
    ],
)
def test_other_tables_from_r(read, text, table):
    assert read(text, "in.txt").table.to_pydict() == table


def test_row_names_that_may_be_a_slip_get_a_warning(read):
    with pytest.warns(UserWarning, match="line 1 is one name short"):
        assert read("a,b\nx,1,2\ny,3,4\n").table["a"].to_pylist() == [1, 3]


def test_spaces_in_one_column_do_not_separate(read):
    with pytest.warns(UserWarning, match="one column"):
        assert read("full name\nAnn Lee\nBo Ek\n").table.column_names == ["full name"]


def test_one_column_with_decimal_commas_has_no_row_names(read):
    with pytest.warns(UserWarning, match="one column"):
        assert read("x\n1,5\n2,25\n", skip=0).table.to_pydict() == {"x": [1.5, 2.25]}


def test_a_long_header_is_read(read):
    names = [f"{'x' * 1000}{place}" for place in range(200)]
    assert read(",".join(names) + "\n" + ",".join("1" * 200)).table.column_names == names


@pytest.mark.parametrize("cell", ["x" * 300_000, "x,\n" * 100_000], ids=["one line", "many lines"])
def test_a_long_cell_near_the_top_is_read(read, cell):
    assert read(f'a,b\n"{cell}y",1\nz,2\n').table.to_pydict() == {"a": [f"{cell}y", "z"], "b": [1, 2]}


@pytest.mark.parametrize(
    "cell", ["x" * 2_100_000, '"' + ("x" * 999 + "\n") * 2100 + '"'], ids=["one line", "many lines"]
)
@pytest.mark.parametrize("line", [1, 2, 250, 301])
def test_a_row_over_the_limit_is_placed(read, cell, line):
    rows = ["a,b", *["x,1"] * 300]
    rows[line - 1] = f"{cell},1"
    with pytest.raises(ValueError, match=f"the row at line {line} is over 2 MB long, which is the limit"):
        read("\n".join(rows))


def test_the_command_takes_the_flags(tmp_path):
    top, bottom = "born,age\ndate,years\n", "Mittel,45.5\n"
    rows = "".join(f"13/05/{year},{124 - year}\n" for year in range(40, 99, 2))
    (tmp_path / "in.csv").write_text(top + rows + ",50\n" + bottom)
    flags = ["--label-rows", 1, "--summary-rows", 1, "--first-year", 1930]
    assert impute(tmp_path / "in.csv", tmp_path / "out.csv", *flags) == 0
    filled = (tmp_path / "out.csv").read_text().removeprefix(top + rows).removesuffix(",50\n" + bottom)
    assert 40 <= int(filled.split("/")[2]) <= 98
