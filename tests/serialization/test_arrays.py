import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from mesh._serialization import dumps
from tests.serialization.trips import ROUTES, Stored, flat, inline, lies_in, stored

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-2] if a.ndim else a,
    lambda a: np.broadcast_to(a, (2, *a.shape)),
]


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


@seeded
@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes(max_size=2) | arrays.unicode_string_dtypes(),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
    ),
    st.sampled_from(VIEWS),
    st.sampled_from(ROUTES),
    st.integers(0, 64),
)
def test_arrays_survive_and_arrive_aligned(array, view, route, padding):
    array = view(array)
    _, arrived = route(("x" * padding, array))
    assert arrived.tobytes() == array.tobytes()
    assert arrived.shape == array.shape
    if array.size:
        assert arrived.dtype == array.dtype
        assert arrived.ctypes.data % 64 == 0


@pytest.mark.parametrize("dtype", ["f8", ">i4", "M8[ns]", "U3", "i4,f4"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_contiguous_arrays_are_read_in_place_and_stay_read_only(dtype, order):
    array = np.arange(12).reshape(3, 4).astype(dtype, order=order)
    assert np.shares_memory(np.frombuffer(dumps(array)[0].parts[-1][1], "u1"), array)
    kept = Stored(array)
    assert lies_in(kept.load().ctypes.data, kept.view)
    for arrived in (kept.load(), inline(array)):
        assert (arrived == array).all()
        assert arrived.flags[order]
        with pytest.raises(ValueError, match="WRITEABLE"):
            arrived.flags.writeable = True


@pytest.mark.parametrize("size", [10, 100_000])
@pytest.mark.parametrize("view", [lambda a: a[::2], lambda a: a.view(Tagged), np.ma.masked_invalid])
def test_writes_to_other_arrays_stay_private(size, view):
    kept = Stored(view(np.ones(size)))
    kept.load()[0] = 5
    assert kept.load()[0] == 1
    assert kept.view == kept.data
    assert bool(kept.mapped) == (size > 10)


@pytest.mark.parametrize("route", ROUTES)
def test_special_arrays_keep_what_makes_them_special(route, tmp_path):
    masked = route(np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=7, hard_mask=True))
    assert (masked.filled().tolist(), masked.hardmask) == ([1, 7, 3], True)
    assert route(np.ma.masked) is np.ma.masked
    tagged = np.arange(3).view(Tagged)
    tagged.tag = "metres"
    assert (type(route(tagged)), route(tagged).tag) == (Tagged, "metres")
    assert route(np.rec.array([(1, 2.0)], names="a,b")).b.tolist() == [2.0]
    assert route(np.array([{"a": 1}, None])).tolist() == [{"a": 1}, None]
    assert route(np.array(["ab", "c"], dtype="T")).tolist() == ["ab", "c"]
    assert route(np.memmap(tmp_path / "file", "u1", "w+", shape=2)).tolist() == [0, 0]


@pytest.mark.parametrize("route", ROUTES)
def test_a_function_may_write_to_the_arrays_it_captured(route):
    scratch = np.zeros(3)
    function = route(lambda: np.add(scratch, 1, out=scratch).sum())
    assert [function(), function(), scratch.sum()] == [3, 6, 0]


ROWS = 20_000


@pytest.fixture(scope="module")
def table():
    numbers = pa.array(np.arange(ROWS), mask=np.arange(ROWS) % 7 == 0)
    text = pa.array([f"a text of some length {n}" for n in range(ROWS)])
    offsets = pa.array(np.arange(ROWS + 1, dtype="i4"))
    fixed = pa.FixedSizeListArray.from_arrays(pa.array(np.arange(ROWS * 2.0)), 2)
    kinds = pa.array(np.arange(ROWS, dtype="i4") % 2).cast("i1")
    return pa.table(
        {
            "number": numbers,
            "flag": numbers.is_null(),
            "text": text,
            "view": text.cast(pa.string_view()),
            "list": pa.ListArray.from_arrays(offsets, text),
            "views": pa.ListArray.from_arrays(offsets, text.cast(pa.string_view())),
            "list_view": pa.ListViewArray.from_arrays(offsets[:-1], [1] * ROWS, numbers),
            "struct": pa.StructArray.from_arrays([numbers, text], ["n", "t"]),
            "map": pa.MapArray.from_arrays(offsets, text, numbers),
            "union": pa.UnionArray.from_sparse(kinds, [numbers, text]),
            "category": pa.DictionaryArray.from_arrays(kinds, ["even", "odd"]),
            "tensor": pa.ExtensionArray.from_storage(
                pa.fixed_shape_tensor(pa.float64(), [2]), fixed
            ),
            "nothing": pa.nulls(ROWS),
        },
        metadata={"made": "here"},
    )


@settings(seeded, max_examples=25)
@given(start=st.integers(0, ROWS), length=st.integers(0, 20))
def test_arrow_slices_travel_without_their_parent(table, start, length):
    rows = table.slice(start, length)
    arrived = inline({"rows": [rows]})["rows"][0]
    arrived.validate(full=True)
    assert arrived.equals(rows, check_metadata=True)
    assert {n for n in rows.column_names if arrived[n].get_total_buffer_size() > 2000} == set()


def test_slices_of_every_arrow_container_are_trimmed(table):
    for whole in (table.to_batches()[0], table["text"], table["text"].chunk(0)):
        rows = whole.slice(500, 10)
        assert stored(rows).equals(rows)
        assert len(flat(rows)) < 12_000


def test_whole_arrow_tables_are_not_copied(table):
    parts = [part for _, part in dumps(table)[0].parts]
    kept = Stored(table)
    arrived = kept.load()
    assert arrived.equals(table)
    for name in ("number", "text", "view", "list", "list_view", "tensor"):
        assert any(lies_in(table[name].chunk(0).buffers()[-1].address, part) for part in parts), (
            name
        )
        assert lies_in(arrived[name].chunk(0).buffers()[-1].address, kept.view)


def test_chunks_send_their_dictionary_once(table):
    words = table["text"].chunk(0)
    chunks = pa.chunked_array([pa.DictionaryArray.from_arrays([n], words) for n in range(10)])
    assert len(flat(chunks)) < 1.1 * words.nbytes
    assert inline(chunks).equals(chunks)


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(
        {
            "number": np.arange(ROWS),
            "other": np.arange(ROWS),
            "time": pd.date_range("2020", periods=ROWS, freq="s"),
            "zoned": pd.date_range("2020", periods=ROWS, freq="s", tz="UTC"),
            "text": pd.array([f"row {n}" for n in range(ROWS)], dtype="string[pyarrow]"),
            "nullable": pd.array([1, None] * (ROWS // 2)),
            "category": pd.Categorical(["a", "b"] * (ROWS // 2)),
            "object": [(n,) for n in range(ROWS)],
        }
    )


def test_frames_are_read_in_place(frame):
    kept = Stored(frame)
    arrived = kept.load()
    assert arrived.equals(frame)
    for name in ("number", "time"):
        assert lies_in(arrived[name].to_numpy().ctypes.data, kept.view)
    assert lies_in(pa.chunked_array(arrived["text"]).chunk(0).buffers()[-1].address, kept.view)


def test_frame_slices_travel_without_their_parent(frame):
    rows = frame.iloc[500:510]
    pd.testing.assert_frame_equal(inline(rows), rows)
    assert len(flat(rows)) < 10_000
