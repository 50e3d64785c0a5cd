import gzip
import re
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, dataset, parquet

from mesh import data

pytestmark = pytest.mark.usefixtures("runtime")

ROWS = [{"a": 1, "b": "é"}, {"a": 2, "b": "y"}]
BOM = "\ufeff"


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    ("read", "name", "content"),
    [
        (data.read_csv, "f.csv", "a,b\n1,é\n2,y"),
        (data.read_csv, "f.csv", BOM + "a,b\r\n1,é\r\n\r\n2,y\r\n"),
        (data.read_csv, "f.csv.gz", gzip.compress("a,b\n1,é\n2,y\n".encode(), mtime=0)),
        (data.read_json, "f.jsonl", BOM + '{"a":1,"b":"é"}\r\n{"a":2,"b":"y"}\r\n'),
        (data.read_json, "f.json", BOM + '[\n {"a":1,"b":"é"},\n {"a":2,"b":"y"}\n]'),
    ],
)
def test_files_as_people_save_them(tmp_path, read, name, content):
    write(tmp_path / name, content)
    write(tmp_path / "_SUCCESS", "")
    assert read(tmp_path).take_all() == ROWS


@pytest.mark.parametrize(
    ("read", "content", "advice"),
    [
        (data.read_csv, "Sales\na,b\n1,2\n", "skip_rows"),
        (data.read_csv, "Sales,,\na,b,c\n1,2,3\n", "skip_rows"),
        (data.read_csv, "Sales,\na,b\n1,2\n", "skip_rows"),
        (data.read_csv, "a;b\n1;2\n", "delimiter=';'"),
        (data.read_csv, "a\tb\n1\t2\n", r"delimiter='\t'"),
        (data.read_csv, "a;b\n1,5;2\n", "delimiter"),
        (data.read_csv, "a,b\n1,é\n".encode("cp1252"), "encoding"),
        (data.read_csv, "a,b\n1,é\n".encode("utf-16"), "encoding"),
        (data.read_csv, "a,a\n1,2\n", "more than one column"),
        (data.read_csv, "", "Empty"),
        (data.read_json, '{"a": 1}\n{"a": ', "JSON parse error"),
        (data.read_json, "[1, 2]", "must hold objects"),
        (data.read_text, b"\xe9\n", "encoding"),
        (data.read_parquet, "PAR1 and no more", "Parquet"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, read, content, advice):
    path = write(tmp_path / "bad", content)
    with pytest.raises(ValueError, match=f"(?s){re.escape(str(path))}.*{re.escape(advice)}"):
        read(path).take_all()


def test_the_options_that_errors_name_work(tmp_path):
    path = write(tmp_path / "f.csv", "Sales\na;b\n1;é\n2;y\n".encode("cp1252"))
    rows = data.read_csv(
        path,
        read_options=csv.ReadOptions(skip_rows=1, encoding="cp1252"),
        parse_options=csv.ParseOptions(delimiter=";"),
    )
    assert rows.take_all() == ROWS
    with pytest.raises(TypeError, match="does not take sep"):
        data.read_csv(path, sep=";")


def test_missing_files(tmp_path):
    here, gone = write(tmp_path / "here.csv", "a\n1\n"), tmp_path / "gone.csv"
    with pytest.raises(FileNotFoundError, match=r"gone\.csv"):
        data.read_csv([here, gone])
    rows = data.read_csv([here, gone], ignore_missing_paths=True)
    assert rows.count() == 1
    with pytest.raises(ValueError, match=r"no files with file_extensions=\['parquet'\]"):
        data.read_parquet(tmp_path)
    here.unlink()
    with pytest.raises(FileNotFoundError, match=r"here\.csv"):
        rows.count()


def test_schemas_must_agree(tmp_path):
    write(tmp_path / "1.csv", "a,b\n1,x\n")
    write(tmp_path / "2.csv", "b,a\n,2\n")
    assert data.read_csv(tmp_path).take_all() == [{"a": 1, "b": "x"}, {"a": 2, "b": None}]
    write(tmp_path / "3.csv", "a,b\n1.5,x\n")
    with pytest.raises(ValueError, match=r"3\.csv.*'a' is double.*1\.csv.*int64.*column_types"):
        data.read_csv(tmp_path).count()
    typed = csv.ConvertOptions(column_types={"a": pa.float64()})
    assert data.read_csv(tmp_path, convert_options=typed).count() == 3
    write(tmp_path / "3.csv", "a,c\n1,x\n")
    with pytest.raises(ValueError, match=r"3\.csv.*\['a', 'c'\].*1\.csv"):
        data.read_csv(tmp_path).count()


def test_text_and_bytes(tmp_path):
    path = write(tmp_path / "f.txt", BOM + "one\r\n\r\n two\n")
    assert data.read_text(path).take_all() == [{"text": "one"}, {"text": " two"}]
    assert data.read_text(path, drop_empty_lines=False).count() == 3
    assert data.read_binary_files(f"file://{tmp_path}", include_paths=True).take_all() == [
        {"bytes": path.read_bytes(), "path": str(path)}
    ]


def test_parquet_partitions_columns_and_filters(tmp_path):
    table = pa.table({"n": [1, 2, 3], "x": [0.5] * 3, "city": ["a b", "a b", "c"]})
    parquet.write_to_dataset(table, tmp_path, partition_cols=["city"])
    rows = data.read_parquet(tmp_path, columns=["city", "n"], filter=dataset.field("n") > 1)
    assert rows.take_all() == [{"city": "a b", "n": 2}, {"city": "c", "n": 3}]
    with pytest.raises(ValueError, match=r"no column \['m'\]"):
        data.read_parquet(tmp_path, columns=["m"])


def test_one_file_is_shared_among_tasks(tmp_path):
    path = write(tmp_path / "f.csv", "a\n" + "1\n" * 100)
    assert data.read_csv(path, override_num_blocks=5).materialize().num_blocks() == 5


def test_parquet_round_trip_and_modes(tmp_path):
    rows = data.range(30).map(lambda row: row | {"image": np.full((2, 2), row["id"], "f4")})
    rows.write_parquet(tmp_path, compression="zstd")
    np.testing.assert_equal(data.read_parquet(tmp_path).take_all(), rows.take_all())
    with pytest.raises(ValueError, match="already holds files"):
        rows.write_parquet(tmp_path, mode="error")
    rows.write_parquet(tmp_path, mode="ignore")
    with pytest.raises(ValueError, match="'item' holds Python objects"):
        data.from_items([Fraction(1, 2)]).write_parquet(tmp_path, mode="overwrite")
    data.read_parquet(tmp_path).limit(29).write_parquet(tmp_path, mode="overwrite")
    assert data.read_parquet(tmp_path).count() == 29


def test_a_file_cannot_ask_to_be_unpickled(tmp_path):
    table = data.from_items([Fraction(1, 2)]).take_batch(batch_format="pyarrow")
    parquet.write_table(table, tmp_path / "f.parquet")
    assert isinstance(data.read_parquet(tmp_path).take_all()[0]["item"], bytes)
