"""The same table in other formats and encodings, and the locations that error messages give."""

import io
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import offline_rl as orl
from support.data import table, warned

CSV = """episode,time,obs_0,obs_mode,action,reward,done
a,2024-02-01 03:00:00,1234.5,café,0,-0.25,False
a,2024-02-01 03:15:00,2,off,1,1.125,True
b,2024-02-01 03:30:00,-3.75,off,1,0,True"""
FRAME = pd.read_csv(io.StringIO(CSV), parse_dates=["time"])


def workbook(path):
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        pd.DataFrame({"About": ["Pump 4", "March"]}).to_excel(book, sheet_name="Notes", index=False)
        FRAME.to_excel(book, sheet_name="Log", startrow=2, startcol=1, index=False)
        book.sheets["Log"]["B1"] = "Pump log"


def arrow_stream(path):
    with pa.ipc.new_stream(path, pa.Schema.from_pandas(FRAME)) as stream:
        stream.write_table(pa.table(FRAME), 2)


def as_json(encoding, **options):
    text = FRAME.to_json(orient="records", date_format="iso", force_ascii=False, **options)
    return lambda path: Path(path).write_text(text, encoding)


WRITERS = {
    "xlsx": lambda path: FRAME.to_excel(path),
    "xlsx with a title and notes": workbook,
    "feather": FRAME.to_feather,
    "arrow stream": arrow_stream,
    "json array": as_json("utf-8"),
    "indented json array": as_json("utf-8-sig", indent=2),
    "json lines in UTF-16": as_json("utf-16", lines=True),
    "json lines in Windows-1252": as_json("cp1252", lines=True),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_another_format_gives_the_csvs_fingerprint_and_times(write):
    write("log.xlsx")
    dataset, expected = orl.import_dataset("log.xlsx", name="other"), table(CSV)
    assert (dataset.fingerprint, dataset.index["end_time"]) == (expected.fingerprint, expected.index["end_time"])


def test_each_worksheet_is_read_as_a_file_and_an_error_names_its_row():
    book = openpyxl.Workbook()
    for title, rows in (("Monday", [[1, 0], [2, 1]]), ("Tuesday", [[3, 1], [], ["#DIV/0!", 0], [4, 0]])):
        worksheet = book.create_sheet(title)
        for row in [["obs", "action"], *rows]:
            worksheet.append(row)
    book.save("log.xlsx")
    with pytest.raises(orl.InputError, match=r"'#DIV/0!' at row 4 of the sheet 'Tuesday' of log\.xlsx"):
        orl.import_dataset("log.xlsx", name="data")
    assert orl.import_dataset("log.xlsx", name="data", sheet="Monday").summary()["steps"] == 2
    with pytest.raises(orl.InputError, match="Did you mean 'Monday'"):
        orl.import_dataset("log.xlsx", name="data", sheet="Mondy")


def test_json_that_holds_columns_is_not_taken_for_one_row():
    FRAME.to_json("log.json", date_format="iso")
    with pytest.raises(orl.InputError, match="orient='records'"):
        orl.import_dataset("log.json", name="data")


def test_an_arrow_files_extension_type_is_refused_and_never_run(watched):
    rows = pa.table({"obs": [1], "action": [0], "note": watched.column})
    with pa.ipc.new_file("log.arrow", rows.schema) as file:
        file.write_table(rows)
    watched.ran.clear()
    with pytest.raises(orl.InputError, match="column 'note' has the Arrow extension type"):
        orl.import_dataset("log.arrow", name="data")
    assert not watched.ran


NUMBERS = np.array([[0.5, 7, 2, 1], [1.5, 8, 2, 1], [0, 1, 2, 1]])
BY_NUMBER = {"obs": "0,1", "action": "2", "reward": "3"}
BY_NAME = {"obs": "x,y"}


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (lambda: np.savetxt("log.csv", NUMBERS, delimiter=","), {"header": False, "columns": BY_NUMBER}),
        (lambda: np.savetxt("log.csv", NUMBERS), {"header": False, "columns": BY_NUMBER}),
        (lambda: np.savetxt("log.csv", NUMBERS, delimiter=",", header="x,y,action,reward"), {"columns": BY_NAME}),
        (lambda: np.savetxt("log.csv", NUMBERS, header="x y action reward"), {"columns": BY_NAME}),
        (lambda: pd.DataFrame(NUMBERS).to_csv("log.csv"), {"columns": BY_NUMBER}),
        (lambda: pd.DataFrame(NUMBERS).to_csv("log.csv", index=False), {"columns": BY_NUMBER}),
    ],
)
def test_numbers_as_numpy_and_pandas_write_them(write, options):
    write()
    episodes = orl.import_dataset("log.csv", name="data", **options).episodes()
    assert [
        [*episode.observations[0], *episode.actions[0], *episode.rewards] for episode in episodes
    ] == NUMBERS.tolist()


def test_a_missing_header_is_not_made_of_the_first_row(cli):
    np.savetxt("log.csv", NUMBERS, delimiter=",")
    command = ["datasets", "import", "log.csv", "--name=data", "--column=obs=0,1", "--column=action=2", "--json"]
    assert "pass --no-header" in cli(*command).err
    assert cli(*command, "--no-header").json["steps"] == 3


def with_word(word, saved_in, late=False, **options):
    rows = "".join(f"{row}.25,shut\n" for row in range(120_000 if late else 3))
    Path("log.csv").write_bytes(f"obs,action\n{rows}0.5,{word}\n".encode(saved_in))
    return orl.import_dataset("log.csv", name="data", **options)


@pytest.mark.parametrize(("word", "encoding"), [("открыть", "cp1251"), ("開く", "shift_jis")])
def test_another_encoding_must_be_named(word, encoding):
    with pytest.raises(orl.InputError, match="Pass `encoding="):
        with_word(word, encoding)
    for dataset in (with_word(word, encoding, encoding=encoding), with_word(word, "utf-8"), with_word(word, "utf-16")):
        assert dataset.spaces["agent"].naming.vocabularies == {"action": ["shut", word]}


@pytest.mark.parametrize(("word", "late"), [("fermé", True), ("öffnen", False), ("auf 20 °C", False), ("não", False)])
def test_windows_1252_needs_no_flag_and_shows_the_words_that_depend_on_it(word, late):
    dataset = with_word(word, "cp1252", late)
    assert word in dataset.spaces["agent"].naming.vocabularies["action"]
    assert warned(dataset, "Windows-1252", repr(word))


def test_an_error_names_the_line_that_an_editor_shows():
    lines = ["Pump log", "", "obs,action,note", '1,0,"two', 'lines"', "", *["2,1,"] * 138, "oops,1,", "3,0,"]
    with pytest.raises(orl.InputError, match=r"'oops' at line 145 of log\.csv"):
        table("\n".join(lines))
    records = [json.dumps({"obs": value, "action": 0}) for value in (1, 2, 3, "oops")]
    with pytest.raises(orl.InputError, match=r"'oops' at line 7 of log\.jsonl"):
        table("\n\n".join(records), path="log.jsonl")


def test_a_dry_run_shows_the_import_and_stores_nothing(cli, home):
    Path("log.csv").write_text(CSV.replace("reward", "gain"))
    outcome = cli("datasets", "import", "log.csv", "--name=data", "--dry-run")
    for expected in ("Columns of episode", "Columns of done", "1234.5", "café", "2 terminated"):
        assert expected in outcome.out
    assert "No column holds the reward" in outcome.err
    assert (orl.list_datasets(), list(home.glob("*/*"))) == ([], [])
    assert orl.preview_import("log.csv")["episodes"] == len(orl.import_dataset("log.csv", name="data").index)
