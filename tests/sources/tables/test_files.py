"""Files as people really save them, and the limits on what they may hold."""

import bz2
import gzip
import lzma
import unicodedata
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import offline_rl as orl
from support.data import flat_file, outline, table, warned

CLEAN = """episode,step,obs_0,obs_mode,action,reward,done
a,0,1234.5,café,0,-0.25,0
a,1,2,off,1,1.125,1
b,0,-3.75,off,1,0,1
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
VARIANTS = {
    "semicolons and decimal commas": SEMICOLONS.encode(),
    "thousands marks": SEMICOLONS.replace("1234", "1.234").encode(),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"').encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "title": f"Pump log, March\n\n{CLEAN}".encode(),
    "padded title": f"Pump log;;;;;;\nExported;today;;;;;\n;;;;;;\n{SEMICOLONS}".encode(),
    "separator line": f"sep=;\n{SEMICOLONS}".encode(),
    "empty rows": f"\n{HEADER}\n{ROWS[0]},,,,,,\n  \n{ROWS[1]}{ROWS[2]}\n\n".encode(),
    "repeated header": f"{HEADER}{ROWS[0]}{HEADER}{ROWS[1]}{ROWS[2]}".encode(),
    "letter case and padding": (HEADER.upper() + "".join(ROWS)).replace(",", " , ").encode(),
    "flag words": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",yes\n").encode(),
    "trailing commas": CLEAN.replace("\n", ",\n").encode(),
    "index column": (f",{HEADER}" + "".join(f"{index},{row}" for index, row in enumerate(ROWS))).encode(),
    "split accents": unicodedata.normalize("NFD", CLEAN).encode(),
    "spaces in names": CLEAN.replace("obs_", "Obs ").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


def imported(content, path="export.dat", **options):
    Path(path).write_bytes(content)
    return orl.import_dataset(path, name="other", **options)


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_each_variant_has_the_clean_files_fingerprint(content):
    assert imported(content).fingerprint == table(CLEAN).fingerprint


def test_skipped_rows_are_counted():
    assert warned(imported(VARIANTS["repeated header"]), "which were skipped: 1 (first: line 3")


def test_an_ambiguous_comma_needs_the_decimal_option():
    text = "episode;obs;action\n0;1,234;0"
    with pytest.raises(orl.InputError, match="'1,234' could mark decimals or thousands"):
        table(text)
    assert [outline(table(text, decimal=mark))["0"][0] for mark in ",."] == [[1.234], [1234]]


@pytest.mark.parametrize(
    "time", ["2024-02-01 03:00", "2024-02-01T04:00:00+01:00", "01.02.2024 03:00", "2024/02/01 03:00", "1706756400000"]
)
def test_times_that_can_be_read_in_only_one_way(time):
    episode = next(table(f"episode,time,obs,action\n0,{time},1,0").episodes())
    assert str(episode.start_time) == "2024-02-01 03:00:00+00:00"


def test_an_ambiguous_date_needs_a_time_format():
    text = "episode,time,obs,action\n0,01/02/2024,1,0"
    with pytest.raises(orl.InputError, match=r"'01/02/2024' at line 2.*time_format='%d/%m/%Y'"):
        table(text)
    assert next(table(text, time_format="%d/%m/%Y").episodes()).start_time.month == 2


def test_a_spreadsheets_day_numbers_are_not_taken_for_seconds():
    text = "time,obs,action\n45323.125,1,0\n45323.25,2,1"
    with pytest.raises(orl.InputError, match="could be seconds or a spreadsheet's days"):
        table(text, max_gap="1h")
    assert list(outline(table(text, max_gap="1h", time_format="spreadsheet"))) == [
        "2024-02-01T03:00:00",
        "2024-02-01T06:00:00",
    ]


def test_unclear_times_that_nothing_depends_on_are_left_out_with_the_reason():
    assert warned(table("episode,step,time,obs,action\n0,0,01/02/2024,1,0"), "have no times", "time_format=")


def test_categories_that_look_like_misspellings_of_each_other_are_named():
    assert warned(table("obs,action\neco,0\nECO.,1"), "different categories: 'ECO.' and 'eco'")


def test_a_folder_a_glob_and_a_zip_skip_junk_files_and_read_hive_folders(tmp_path):
    files = {f"logs/episode={row[0]}/part-{index}.csv": HEADER[8:] + row[2:] for index, row in enumerate(ROWS)}
    files |= {"logs/_SUCCESS": "", "logs/.part.crc": "\0", "logs/README.md": "# Logs", "logs/__MACOSX/part.csv": "\0"}
    with zipfile.ZipFile("logs.zip", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
        archive.extractall()
    fingerprints = {
        orl.import_dataset(source, name="x").fingerprint for source in ("logs", "logs/**/part-*.csv", "logs.zip")
    }
    assert fingerprints == {table(CLEAN).fingerprint}


def test_a_zip_member_cannot_be_written_outside(tmp_path):
    with zipfile.ZipFile("logs.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(str(tmp_path / "escaped.csv")), CLEAN)
    assert orl.import_dataset("logs.zip", name="x").summary()["steps"] == 3
    assert not (tmp_path / "escaped.csv").exists()


def test_a_cut_off_file_is_named():
    table(CLEAN)
    pd.read_csv("log.csv").to_parquet("whole.parquet")
    for content in (Path("whole.parquet").read_bytes(), VARIANTS["gzip"], VARIANTS["zstd"]):
        with pytest.raises(orl.InputError, match=r"export\.dat is cut off"):
            imported(content[:-8])


def test_an_unknown_extension_type_is_refused_by_column_and_never_run(watched):
    inner = pa.StructArray.from_arrays([watched.column], ["x"])
    pq.write_table(pa.table({"obs": [1], "action": [0], "note": inner}), "log.parquet")
    watched.ran.clear()
    with pytest.raises(orl.InputError, match=r"column 'note' has the Arrow extension type 'tests\.watched'"):
        orl.import_dataset("log.parquet", name="x")
    assert not watched.ran
    pq.read_table("log.parquet")
    assert watched.ran


class TestLimits:
    @pytest.mark.parametrize("depth", [17, 50_000])
    @pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
    def test_nesting(self, depth, opening, closing):
        cell = opening * depth + "1" + closing * depth
        for text in (f'{{"action": 0, "obs": {cell}}}', 'obs,action\n"' + cell.replace('"', '""') + '",0'):
            with pytest.raises(orl.InputError, match="nested more than 16 levels"):
                imported(text.encode())

    def test_cell_size(self):
        cell = "1" * (17 * 2**20)
        pq.write_table(pa.table({"obs": [cell], "action": [0]}), "log.parquet")
        late = "obs,action\n" + "1,0\n" * 3000
        texts = [f'{{"action": 0, "obs": "{cell}"}}', f"obs,action\n{cell},0\n", f"{late}{cell}{cell},0\n"]
        for content in (*map(str.encode, texts), Path("log.parquet").read_bytes()):
            with pytest.raises(orl.InputError, match="larger than the limit of 16 MB"):
                imported(content)

    def test_categories(self):
        with pytest.raises(orl.InputError, match="more than 10,000 different values"):
            orl.import_dataset(pd.DataFrame({"action": [f"id{index}" for index in range(10_001)], "obs": 0}), name="x")

    def test_expansion(self, home):
        zeros = bytes(100 * 2**20)
        with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("log.csv", zeros)
        np.savez_compressed("bomb.npz", observations=np.frombuffer(zeros, np.uint8))
        Path("bomb.gz").write_bytes(gzip.compress(zeros))
        with h5py.File(flat_file("bomb.h5"), "a") as file:
            file.create_dataset("sparse", (10**12,), "f4", chunks=(1000,))
        for path in ("bomb.zip", "bomb.npz", "bomb.gz", "bomb.h5"):
            with pytest.raises(orl.InputError, match=f"{path} expands from .* to over 200 times"):
                orl.import_dataset(path, name="x")
        assert not list(home.glob("datasets/*"))
        with pytest.raises(orl.InputError, match="which columns hold the action"):
            orl.import_dataset("bomb.npz", name="x", max_expansion=2000)


def test_dates_that_are_numbers_need_a_time_format_and_then_cut_at_gaps():
    frame = pd.DataFrame({"time": [20240130, 20240131, 20240210], "obs": 1.0, "action": 0})
    with pytest.raises(orl.InputError, match="could be a date or a count"):
        orl.import_dataset(frame, name="data", max_gap="2d")
    dataset = orl.import_dataset(frame, name="data", max_gap="2d", time_format="%Y%m%d")
    assert list(outline(dataset)) == ["2024-01-30T00:00:00", "2024-02-10T00:00:00"]


def test_a_dotted_date_always_starts_with_its_day():
    text = "time,obs,action\n01.02.2024 10:00,1,0\n{},2,1"
    assert list(outline(table(text.format("2024-02-01 10:20"), max_gap="1h"))) == ["2024-02-01T10:00:00"]
    with pytest.raises(orl.InputError, match=r"'01\.13\.2024' at line 3"):
        table(text.format("01.13.2024"), max_gap="1h")
