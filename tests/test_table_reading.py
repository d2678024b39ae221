"""Files as people save them give the values that they mean, or a message that names the place."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from rustingbrain.data.text import COMPRESSED
from rustingbrain.tables.categories import group
from rustingbrain.tables.dates import holds_dates, read_dates
from rustingbrain.tables.numbers import holds_codes, holds_numbers, read_numbers
from rustingbrain.tables.reading import open_table
from rustingbrain.tables.table import ReadOptions
from rustingbrain.tables.writing import csv_chunks

HEADER = "city,size,price"
ROWS = ["Oslo,1.5,10", "Rome,2.5,20", "Lima,,35", "Oslo,4,40", "Rome,5,50", "Lima,6.25,60"]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
SIZES = [1.5, 2.5, np.nan, 4, 5, 6.25]


@pytest.fixture
def opened(tmp_path):
    def open_text(text, wanted=("price",), **options):
        (tmp_path / "t.csv").write_bytes(text.encode(options.get("encoding", "utf-8")))
        return open_table(tmp_path / "t.csv", wanted, ReadOptions(**options))

    return open_text


@pytest.fixture
def column(opened):
    return lambda cells, name="a", **options: opened(f"{name};price\n" + "".join(f"{c};1\n" for c in cells), **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",\n"),
        HEADER + "\n" + "".join(row + ",\n" for row in ROWS),
        CLEAN.replace(HEADER, "City , SIZE,Price"),
        "Prices, by city\n\n" + CLEAN,
        "price,,\n,,\n" + CLEAN,
        "Place,Values,\n" + CLEAN,
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace(HEADER, HEADER + "\n,m2,$"),
        CLEAN.replace("Lima,,35\n", "Lima,NA,35\n\n  \n,,\n") + ",,\n\n",
        CLEAN + "Total,19.25,215\n",
        CLEAN + ",19.25,215\n",
        CLEAN + "Total,19.25,215\nAverage,3.85,35.8\n",
        CLEAN + "Grand Total,3.85,215\n",
        CLEAN.replace("Lima,,35\n", "Lima,,35\nNorth Total,4,65\n") + "South Total,15.25,150\nGrand Total,19.25,215\n",
        CLEAN + "\nAverage,3.85,35.8\n",
    ],
)
def test_layouts_give_the_same_table(opened, text):
    table = opened(text)
    assert len(table.names) == 3
    np.testing.assert_array_equal(read_numbers(table, table.find("size", "")).values, SIZES)
    assert group(table, table.find("city", "")).labels == ["Lima", "Oslo", "Rome"]


@pytest.mark.parametrize(
    "last", ["Average,3,7", "Paris,19.25,7", ",3,7", "Oslo,19.25,215", "sum,3,7", "Total,6.25,60", "total,,", "Sum,0,0"]
)
def test_a_last_row_that_only_resembles_totals_stays(opened, last):
    assert len(opened(CLEAN + last)) == 7


def test_what_is_skipped_is_reported(opened):
    notes = opened("Report\n" + CLEAN.replace(HEADER, HEADER + "\n,m,$\n") + "Total,,215\n").notes
    assert all(word in note for word, note in zip(["Report", "line 4", "line 3", "line 11"], notes, strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Oslo,1,5,10\n", "line 8: this row has 4"),
        (CLEAN + "Oslo,1", "line 8: this row has 2"),
        (CLEAN.replace(HEADER, "size,price"), "line 2: this row has 3"),
        ('price,note\n1,"two\nlines"\n2,"open\n3,c\n4,d\n', "line 4: a cell opens"),
        ('""\n', "no header"),
    ],
)
def test_a_broken_layout_names_its_line(opened, text, message):
    with pytest.raises(ValueError, match=message):
        opened(text)


def test_lines_count_titles_gaps_and_breaks_in_cells(opened):
    table = opened('Title\n\nnote,price\n"a\nb",1\n\n \nc,2\nd,approx 3200\n')
    with pytest.raises(ValueError, match=r'line 9: column "price" holds numbers, but this cell is "approx 3200"'):
        read_numbers(table, 1)


def test_another_encoding_is_named_not_guessed(opened, tmp_path):
    assert opened("city,price\nKöln,1\n", encoding="cp1252").frame["city"][0] == "Köln"
    with pytest.raises(ValueError, match="--encoding"):
        open_table(tmp_path / "t.csv", ["price"], ReadOptions())


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-2", ""],
        ["1,234.5", "(2)", "n/a"],
        ["1.234,5", "2-", "-"],
        ["1\u00a0234,5", "\u22122", "NaN"],
        ["1'234.5", " -\uff12 ", "?"],
        ["1.2345E+03", "-2e0", "null"],
        ["$1,234.50", "-$2", ""],
        ["1234,5 kg", "-2 kg", ""],
    ],
)
def test_number_spellings(column, cells):
    assert holds_numbers(column(cells), 0)
    np.testing.assert_array_equal(read_numbers(column(cells), 0).values, [1234.5, -2, np.nan])


@pytest.mark.parametrize("odd", ["approx 3", "#DIV/0!", "inf", "1e999", "3 kg", "1,5", "1.2.3", "<5", "(3"])
def test_one_odd_cell_is_named_and_makes_no_categories(column, odd):
    table = column(["1.5", "2.5", odd, "4"])
    assert holds_numbers(table, 0)
    with pytest.raises(ValueError, match='line 4: column "a" holds numbers') as error:
        read_numbers(table, 0)
    assert f'"{odd}"' in str(error.value)


def test_an_ambiguous_mark_takes_evidence_or_an_option(opened, column):
    for cell in ("1.234", "1,234"):
        with pytest.raises(ValueError, match=f'line 3: .*"{cell}".*--decimal'):
            read_numbers(column(["950", cell]), 0)
    for table, expected in [
        (column(["1.234"], decimal="comma"), 1234),
        (column(["1.234"], decimal="point"), 1.234),
        (column(["1.234", "0.5"]), 1.234),
        (opened("a;price\n1.234;0,5\n"), 1234),
        (opened("a;price\n1,234;0.5\n"), 1234),
        (opened("a,price\n1.234,5\n"), 1.234),
    ]:
        assert read_numbers(table, 0).values[0] == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-02-01", "2024-01-31"],
        ["01/02/2024", "31/01/2024"],
        ["2/1/24", "1/31/24"],
        ["01.02.2024", "31.01.2024"],
        ["2024/02/01", "31/01/2024"],
        ["1 Feb 2024", "January 31st, 2024"],
        ["01-FEB-24", "Wed, 31 Jan 2024 12:00 AM"],
        ["2024-02-01T00:00:00+02:00", "2024-01-31T00:00:00Z"],
        ["45323", "45322"],
        ["20240201", "20240131"],
    ],
)
def test_date_spellings(column, cells):
    table, first = column([*cells, ""], "due date"), (datetime.date(2024, 2, 1) - datetime.date(1970, 1, 1)).days
    assert holds_dates(table, 0)
    np.testing.assert_array_equal(read_dates(table, 0).values, [first, first - 1, np.nan])


@pytest.mark.parametrize("name", ["sales_per_day", "Day Rate", "revenueToDate", "year to date", "steps_day"])
def test_amounts_are_no_dates_whatever_their_name(column, name):
    assert not holds_dates(column(["19000", "45322", "70000"], name), 0)


@pytest.mark.parametrize(
    ("years", "form"),
    [
        (range(1940, 2001), "%m/%d/%y"),
        (range(1925, 2016), "%d-%b-%y"),
        (range(1950, 1991, 4), "%d.%m.%y"),
        ([1975, 1999, 2024], "%m/%d/%y"),
    ],
)
def test_two_digit_years_get_the_century_that_the_column_implies(column, years, form):
    dates = [datetime.date(year, 6, 15) for year in years]
    days = [(date - datetime.date(1970, 1, 1)).days for date in dates]
    assert read_dates(column([date.strftime(form) for date in dates]), 0).values.tolist() == days


@pytest.mark.parametrize("years", [range(55, 66), range(100), [5, 39, 67], [20, 1915, 1925]])
def test_an_open_century_is_refused(column, years):
    with pytest.raises(ValueError, match=r"line 2: .*century.*four digits"):
        read_dates(column([f"06/15/{year:02}" for year in years]), 0)


@pytest.mark.parametrize(
    ("others", "codes"),
    [
        (["PC 17599", "A/5 21171", "STON/O2. 3101282", "LINE"], True),
        (["c536379", "c536383", "c536391"], True),
        (["12A", "7B", "9C", "4D"], True),
        (["3+"] * 5, True),
        (["approx 3200", "approx 10", "about 7"], False),
        (["12K", "15K", "3M"], False),
        (["1-May", "2-May", "3-Jun"], False),
        (["1O5"], False),
    ],
)
def test_whole_numbers_among_codes_are_codes(column, others, codes):
    assert holds_codes(column([*range(10), *others]), 0) == codes


@pytest.mark.parametrize("suffix", COMPRESSED)
def test_a_compressed_file(tmp_path, suffix):
    path = tmp_path / f"t.csv{suffix}"
    with COMPRESSED[suffix](path, "wb") as file:
        file.write(CLEAN.encode())
    np.testing.assert_array_equal(read_numbers(open_table(path, [], ReadOptions()), 1).values, SIZES)


def test_cells_merged_over_rows_hold_for_each(tmp_path):
    table = pd.DataFrame({"city": ["Oslo", "Oslo", "Rome", "Rome"], "year": [1, 2, 1, 2], "price": [5, 6, 8, 7]})
    table.set_index(["city", "year"]).to_excel(tmp_path / "t.xlsx")
    assert open_table(tmp_path / "t.xlsx", ["price"], ReadOptions()).frame.to_dict() == table.to_dict()


def test_doubtful_dates_are_not_guessed(column):
    with pytest.raises(ValueError, match=r'line 3: .*"01/02/1970".*--date-order dmy or mdy'):
        read_dates(column(["01/01/1970", "01/02/1970"]), 0)
    assert read_dates(column(["01/02/1970 6:00 pm"], date_order="dmy"), 0).values == [31.75]
    assert read_dates(column(["01/02/1970"], date_order="mdy"), 0).values == [1]
    for odd in ("2023-02-29", "soon", "01/13/2024"):
        with pytest.raises(ValueError, match=f'line 4: .*holds dates.*"{odd}"'):
            read_dates(column(["13/01/2024", "14/01/2024", odd]), 0)
    assert not holds_dates(column(["1.2.3", "1.2.10"]), 0)
    assert not holds_dates(column(["45322"], "price2"), 0)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["Köln", "Köln", "KÖLN", "Ko\u0308ln", " köln.", "\uff2b\u00f6ln", "NA"], ["", "Köln"]),
        (["AA", "Aa", "aa"] * 5, ["AA", "Aa", "aa"]),
        (["EU", "NA", "APAC"], ["APAC", "EU", "NA"]),
        (["10", "2", "2", "2.0"], [2, 10]),
        (["007", "010"], ["007", "010"]),
    ],
)
def test_categories(column, cells, labels):
    assert group(column(cells), 0).labels == labels


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_workbooks(tmp_path):
    rows = [["Title"], [], [None, "day", "price", "rate"], [None, datetime.date(1970, 1, 3), 1.234, 1]]
    rows += [[None, "4 Jan 1970", "n/a", "#DIV/0!"]]
    table = open_table(workbook(tmp_path / "a.XLSX", Notes=[["Read me"]], Data=rows), ["price"], ReadOptions())
    assert table.names == ["day", "price", "rate"]
    assert read_dates(table, 0).values.tolist() == [2, 3]
    np.testing.assert_array_equal(read_numbers(table, 1).values, [1.234, np.nan])
    with pytest.raises(ValueError, match=r'sheet "Data", row 5: .*#DIV/0!'):
        read_numbers(table, 2)

    path = workbook(tmp_path / "b.xlsx", Old=[["price"], [1]], New=[["price"], [2]])
    assert open_table(path, ["price"], ReadOptions(sheet="new")).frame["price"].tolist() == [2]
    for sheet, message in [(None, '"Old", "New"; choose one with --sheet'), ("x", 'no sheet "x"')]:
        with pytest.raises(ValueError, match=message):
            open_table(path, ["price"], ReadOptions(sheet=sheet))


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "damaged"), ("a.parquet", "damaged"), ("a.xls", "save the")])
def test_a_file_that_is_not_what_its_name_says(tmp_path, name, message):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(ValueError, match=message):
        open_table(tmp_path / name, ["price"], ReadOptions())


def test_written_text_stays_text_and_numbers_stay_numbers():
    written = {
        "=1+1": "'=1+1",
        " @SUM(A1)": "' @SUM(A1)",
        "-2+cmd|x": "'-2+cmd|x",
        "+A1": "'+A1",
        "-1.5e-3": "-1.5e-3",
        "-$5": "-$5",
        "-1.234,5": '"-1.234,5"',
        "a;=1": '"a;=1"',
        'say "hi"\n': '"say ""hi""\n"',
        "": "",
    }
    text = "".join(csv_chunks(pd.DataFrame({"=name": list(written), "n": -0.5})))
    assert text == "'=name,n\n" + "".join(f"{cell},-0.5\n" for cell in written.values())
