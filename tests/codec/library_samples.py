"""Arrays, frames and images of every kind that the codec carries, with a strict comparison for each."""

import datetime as dt
import decimal

import numpy as np
import pandas as pd
from PIL import Image

from executor_api.codec import Record

NESTED = np.dtype([("a", "u1"), ("b", [("x", ">f8", (2,)), ("y", "U2")])], align=True)
ARRAYS = [
    *(
        np.arange(6).astype(code).reshape(2, 3)
        for code in ["?", "i1", ">u2", "i8", "f2", "f4", "c16", "S3", "U3"]
    ),
    *(np.array(1.5), np.zeros((0, 3)), np.zeros((3, 0), "U2"), np.array([b"ab"], "V2")),
    *(np.arange(12.0).reshape(3, 4).T, np.arange(12)[::-2], np.broadcast_to(np.arange(2), (3, 2))),
    np.array(["2024-01-01", "NaT"], "M8[ns]"),
    np.array([1, 2], "m8[15m]"),
    np.array([[1, "a"], [None, {"k": b"x"}]], object),
    np.array([[1, 2], [3]], object),
    np.array([(1, ([1.5, 2], "hé"))], NESTED),
    np.array([(1, [2]), (3, None)], [("n", "i4"), ("o", "O")]),
    np.rec.array([(1, 2.5)], [("n", "i4"), ("x", "f8")]),
    np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=-1),
    np.ma.array([1.5], dtype="f4"),
    np.ma.array([(1, 2.0)], mask=[(0, 1)], dtype=[("n", "i1"), ("x", "f8")]),
]
if hasattr(np, "dtypes") and hasattr(np.dtypes, "StringDType"):
    ARRAYS.append(np.array(["a", "longer"], "T"))

NUMPY_SCALARS = [
    *(np.bool_(True), np.int8(-3), np.uint64(2**64 - 1), np.float16(0.1), np.float32("nan"), np.float64(0.1)),
    *(np.complex64(1 + 2j), np.str_("é"), np.str_(""), np.bytes_(b"x"), np.array([(1, 2)], "i4,f8")[0]),
    *(np.datetime64(1, "ns"), np.datetime64("2024-02"), np.datetime64("NaT", "s"), np.timedelta64(3, "h")),
    *(np.dtype("f4"), np.dtype([("a", "i4", (2,))])),
]

DAYS = pd.date_range("2024-10-26", periods=3)
COLUMNS = {
    "int": [1, 2, 3],
    "float": [1.5, None, np.inf],
    "text": ["a", None, "한"],
    "objects": pd.Series(["a", "b", "c"], dtype=object),
    "mixed": [decimal.Decimal("1.0"), [1], dt.date(2024, 1, 1)],
    "Int8": pd.array([1, None, 3], "Int8"),
    "UInt64": pd.array([2**64 - 1, None, 3], "UInt64"),
    "Float32": pd.array([1.5, None, 3], "Float32"),
    "boolean": pd.array([True, None, False], "boolean"),
    "string": pd.array(["a", None, ""], "string"),
    "category": pd.Categorical(["b", None, "a"], ["b", "a", "c"], ordered=True),
    "cut": pd.cut([1, 5, 9], 3),
    "day": pd.to_datetime(["2024-01-01", None, "2024-01-03"]),
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "offset": DAYS.tz_localize(dt.timezone(dt.timedelta(hours=2))),
    "delta": pd.to_timedelta([1, None, 3], unit="s"),
    "period": pd.PeriodIndex(["2024Q1", None, "2024Q3"], freq="Q"),
    "interval": pd.interval_range(0, 3, closed="left"),
    "sparse": pd.arrays.SparseArray([0, 1, 0], fill_value=0),
}
FRAME = pd.DataFrame(COLUMNS)
FRAME.attrs = {"unit": "kg"}
INDEXES = [
    pd.RangeIndex(10, 4, -2, name="r"),
    pd.Index(["a", "a", "b"], name=("x", 1)),
    pd.Index([(1, 2), (3, 4), (5, 6)], tupleize_cols=False),
    pd.MultiIndex.from_arrays([["a", "a", None], DAYS.tz_localize("UTC")], names=["k", None]),
    pd.date_range("2024-01-31", periods=3, freq=pd.offsets.MonthEnd()),
    pd.date_range("2024-01-01", periods=3, freq=pd.offsets.Hour(2), tz="Asia/Tokyo"),
    pd.timedelta_range("1D", periods=3),
    pd.period_range("2024-01", periods=3, freq="M"),
    pd.CategoricalIndex([3, 1, 3]),
    pd.interval_range(DAYS[0], periods=3),
]
PANDAS = [
    *(
        FRAME,
        FRAME.iloc[:0],
        FRAME[[]],
        pd.DataFrame(),
        FRAME[["int", "int", "float"]].T,
        FRAME[["int", "day"]].describe(),
    ),
    *(FRAME[name] for name in FRAME),
    *INDEXES,
    *(pd.DataFrame(np.eye(3), index=index, columns=index) for index in INDEXES),
    *(FRAME[name].array for name in ("int", "day", "Int8", "category")),
    *(
        pd.NA,
        pd.NaT,
        pd.Timestamp("2024-01-01 00:00:00.000000001"),
        pd.Timedelta(1),
        pd.Period("2024-03", "M"),
    ),
    pd.Timestamp("2024-10-27 01:30", tz="UTC").tz_convert("Europe/Paris"),
    *(pd.Interval(0, 1.5, "both"), pd.Interval(DAYS[0], DAYS[1])),
]


def picture(mode):
    size = len(Image.new(mode, (11, 3)).tobytes())
    image = Image.frombytes(mode, (11, 3), bytes(position * 7 % 64 for position in range(size)))
    if mode in ("P", "PA"):
        image.putpalette(bytes(range(192)))
    return image


MODES = ["1", "L", "P", "LA", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "LAB", "HSV", "I", "F", "I;16", "I;16B"]
IMAGES = [*map(picture, MODES), picture("RGBA").quantize(4), Image.new("RGB", (0, 2)), picture("P")]
IMAGES[-1].info.update(transparency=3, dpi=(72.0, 96.0))

EVERYTHING = [*ARRAYS, *NUMPY_SCALARS, *PANDAS, *IMAGES]


def assert_same(got, sent):
    assert isinstance(got, Record) if type(sent) is Record else type(got) is type(sent)
    if isinstance(sent, pd.DataFrame):
        pd.testing.assert_frame_equal(
            got, sent, check_exact=True, check_index_type=True, check_column_type=True
        )
        assert got.attrs == sent.attrs
    elif isinstance(sent, pd.Series):
        pd.testing.assert_series_equal(got, sent, check_exact=True, check_index_type=True)
    elif isinstance(sent, pd.Index):
        pd.testing.assert_index_equal(got, sent, exact=True)
        assert getattr(got, "freq", None) == getattr(sent, "freq", None)
    elif isinstance(sent, Image.Image):
        assert (got.mode, got.size, got.info) == (sent.mode, sent.size, sent.info)
        assert (got.tobytes(), got.getpalette(None)) == (sent.tobytes(), sent.getpalette(None))
    elif isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape, repr(got)) == (sent.dtype, sent.shape, repr(sent))
        assert got.flags.writeable
    else:
        assert repr(got) == repr(sent)
