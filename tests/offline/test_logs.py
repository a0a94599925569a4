import io
import re

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from tests.support import Ledger, Spaces, returns, small, stored

SEEN = ["T °C", "flow", "speed, rpm"]
COLUMNS = {"observations": SEEN, "actions": ["u"], "reward": "r", "episode": "batch"}
NAMES = ["time", *SEEN, "u", "r", "batch"]
ROWS = [
    [f"2031-03-04 10:00:0{row}", 20.5 + row, row / 8, 1234.5 * row, (row - 3) / 4, -row / 2, f"B{row // 4}"]
    for row in range(8)
]
STARTS = [0, 1, 2, 4, 5, 6]


def frame():
    return pd.DataFrame(ROWS, columns=NAMES)


def steps(starts):
    return [(ROWS[row][1:4], ROWS[row][4], ROWS[row][5], ROWS[row + 1][1:4], False) for row in starts]


def lines(separator=";", number=lambda value: str(value).replace(".", ","), cell=str):
    rows = [[number(value) if isinstance(value, float) else value for value in row] for row in [NAMES, *ROWS]]
    return [separator.join(f'"{text}"' if separator in text else cell(text) for text in row) for row in rows]


def saved(rows, end="\n", encoding="utf-8"):
    return "".join(row + end for row in rows).encode(encoding)


def changed(row, name, text):
    """The file with one cell changed. The row is in line ``row + 2``."""
    rows = [line.split(";") for line in lines()]
    rows[row + 1][NAMES.index(name)] = text
    return saved(map(";".join, rows))


def grouped(spacer, mark):
    return lambda value: f"{value:,}".translate(str.maketrans(",.", spacer + mark))


def added(source, env=None, **columns):
    model = small(env or Ledger(), n_steps=3)
    summary = model.add_log(io.BytesIO(source) if isinstance(source, bytes) else source, **COLUMNS | columns)
    return stored(model), summary


def assert_stores(source, starts=STARTS, summary=(8, 6, 2, 0), **columns):
    rows, found = added(source, **columns)
    np.testing.assert_allclose(rows, returns(steps(starts), n_steps=3), rtol=1e-6)
    assert found == summary


HEADER, *BODY = GERMAN = lines()
FILES = {
    "clean": saved(lines(",", str)),
    "decimal commas": saved(GERMAN),
    "semicolons and points": saved(lines(";", str)),
    "quoted decimal commas": saved(lines(",")),
    "tabs": saved(lines("\t", str)),
    "tabs and decimal commas": saved(lines("\t")),
    "bars": saved(lines("|", str)),
    "spaces": saved(lines(" ", str, "  {}".format)),
    "BOM": saved([line.partition(";")[2] for line in GERMAN], "\r\n", "utf-8-sig"),
    "UTF-16": saved(lines("\t"), "\r\n", "utf-16"),
    "UTF-16, big-endian": saved(["\N{BYTE ORDER MARK}", *GERMAN], "\r\n", "utf-16-be"),
    "Windows-1252": saved(GERMAN, "\r\n", "cp1252"),
    "Windows-1251": saved(["Журнал печи", *GERMAN], "\r\n", "cp1251"),
    "carriage returns": saved(GERMAN, "\r"),
    "doubled carriage returns": saved(GERMAN, "\r\r\n"),
    "sep line": saved(["sep=;", *GERMAN], "\r\n", "utf-8-sig"),
    "titles": saved(['Kiln 2, north; the 6" pipe', "", "Interval;0,5;s", '"Exported', "by: me, 1, 2", *GERMAN]),
    "padded title": saved(["Kiln 2;;;;;;", ";;;;;;", *GERMAN]),
    "title that lists the columns": saved(["Tags;" + ";".join(reversed(NAMES)), *GERMAN]),
    "units": saved([HEADER, ";°C;m³/h;1/min;1;-;", "Time;Oven;Gas;Fan;Valve;Gain;Lot", *BODY], encoding="cp1252"),
    "footer": saved([*GERMAN, "", "End of report"]),
    "totals": saved([*GERMAN, "", "Sum;192;3,5;34566;1;-14;", "Mean;24;0,4375;4320,75;0,125;-1,75;"]),
    "footer without a line end": saved(GERMAN) + b"8 rows",
    "empty rows": saved(["", HEADER, "", *BODY[:2], ";;;;;;", " ", '"";""', *BODY[2:], ";;", ""]),
    "trailing separators": saved(line + ";;" for line in GERMAN),
    "trailing separators in rows": saved([HEADER, *(line + ";" for line in BODY)]),
    "trailing separator in the header": saved([HEADER + ";", *BODY])[:-1],
    "padding": saved(lines(cell="  {} ".format)),
    "quotes": saved(lines(cell='"{}"'.format)),
    "padded quotes": saved(lines(",", str, ' "{}" '.format)),
    "name on two lines": saved([HEADER.replace("T °C", '"T\n°C"'), *BODY], "\r\n"),
    "NumPy's header": saved(["# " + HEADER[5:], *(line.partition(";")[2] for line in BODY)]),
    "thousands with points": saved(lines(number=grouped(".", ","))),
    "thousands with commas": saved(lines(",", grouped(",", "."))),
    "thousands with spaces": saved(lines(number=grouped("\N{NO-BREAK SPACE}", ",")), encoding="cp1252"),
    "thousands with apostrophes": saved(lines(number=grouped("'", "."))),
    "exponents": saved(lines(number=lambda value: f"{value:+.6E}".replace(".", ",").replace("-", "\N{MINUS SIGN}"))),
    "no last line end": saved(GERMAN)[:-1],
    "zeros after a power cut": saved(GERMAN) + bytes(40),
    "repeated names": saved([HEADER + ";u;Status;Status", *(f"{line};{line.split(';')[4]};Good;0" for line in BODY)]),
    "remark on two lines": saved([HEADER + ";note", BODY[0] + ';"door\nopen"', *BODY[1:]]),
}


@pytest.mark.parametrize("contents", FILES.values(), ids=FILES)
def test_file_as_it_was_saved_gives_the_steps_of_a_clean_one(contents):
    assert_stores(contents)
    assert_stores(contents, reward=lambda log: 19 - log["T °C"] - 2 * log["u"] + 8 * log["flow"])


def test_case_of_a_name_counts_only_where_it_tells_columns_apart():
    text = b"t,P mW,P MW,FLOW,u\n0,1,2,3,0\n1,4,5,6,0\n"
    rows, _ = added(text, observations=["P MW", "P mW", "flow"], reward="u", episode=None)
    assert rows[0][:3].tolist() == [2, 1, 3]
    with pytest.raises(ValueError, match="no column 'T'"):
        added(text, observations=["T"] * 3, reward="u", episode=None)


def test_paths_open_files_and_frames_are_alike(tmp_path):
    (path := tmp_path / "log.csv").write_bytes(FILES["BOM"])
    as_text, nullable = pd.read_csv(path, sep=";"), frame().convert_dtypes()
    with path.open(encoding="utf-8") as file:
        for source in (path, str(path), file, frame(), frame().set_index("time"), as_text, nullable):
            assert_stores(source)


@pytest.mark.parametrize("name", ["flow", "u", "r", "batch"])
@pytest.mark.parametrize("text", ["", " ", "Bad", "#N/A", "#DIV/0!", "NaN", "-", "-1.#IND", "[-11059] No Data", "inf"])
def test_missing_sample_breaks_the_sequence_and_is_counted(name, text):
    starts = [0, 2, 4, 5, 6] if name in ("u", "r") else STARTS[2:]  # The step that leads to a missing action is known.
    is_label = name == "batch" and text.strip()
    assert_stores(changed(1, name, text), starts, (8, len(starts), 4, 0) if is_label else (8, len(starts), 2, 1))


@pytest.mark.parametrize("row", [0, 7])
def test_missing_first_or_last_sample_is_not_taken_for_units(row):
    body = [*BODY[:row], ";Bad" * 6, *BODY[row + 1 :]]
    assert_stores(saved([HEADER, *body]), STARTS[:-1] if row else STARTS[1:], (8, 5, 3, 1))


def test_last_row_of_an_episode_needs_no_action_or_reward():
    log = frame()
    log.loc[[3, 7], ["u", "r"]] = None
    assert_stores(log)


@pytest.mark.parametrize("quoted", [False, True])
def test_last_line_that_was_cut_off_is_a_missing_sample(quoted):
    order = ["batch", "u", "r", *SEEN, "time"]
    contents = frame()[order].to_csv(index=False, float_format="%.5e", quoting=int(quoted)).encode()
    for end in range(contents.rindex(b"B1") + 6, contents.rindex(b",") + 1):
        assert_stores(contents[:end], STARTS[:-1], (8, 5, 2, 1))


def test_header_where_files_were_joined_is_a_break():
    assert_stores(saved([*GERMAN[:5], HEADER, *GERMAN[5:]]), summary=(9, 6, 1, 1), episode=None)


@given(st.lists(st.tuples(st.sampled_from("aab"), st.sampled_from([True, True, True, False])), max_size=12))
def test_steps_join_whole_neighbours_in_one_episode(rows):
    rows = [("a", True), ("a", True), *rows]
    log = pd.DataFrame({"batch": [label for label, _ in rows], "u": 0.5, "r": 1.0})
    log["x"] = [row if is_there else None for row, (_, is_there) in enumerate(rows)]
    starts = [row for row in range(len(rows) - 1) if rows[row] == rows[row + 1] and rows[row][1]]
    found, summary = added(log, observations=["x"] * 3)
    expected = returns([([row] * 3, 0.5, 1.0, [row + 1] * 3, False) for row in starts], n_steps=3)
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert (summary.steps, summary.missing) == (len(starts), log["x"].isna().sum())


def test_plant_at_rest_loses_no_step_and_no_return_crosses_a_break():
    log = pd.DataFrame({"x": 1.0, "u": 0.0, "r": [0, 1, 0, 0, 2, 0], "batch": ["1.1"] * 3 + ["1.10"] * 3})
    rows, _ = added(log.to_csv().encode(), observations=["x"] * 3)
    np.testing.assert_allclose([row[4] for row in rows], [0.99, 1, 1.98, 2], rtol=1e-6)


def test_functions_get_a_copy_and_may_reorder_it():
    def reward(log):
        log["flow"] = 0
        return log.sort_values("r")["r"]

    log = frame().set_index(np.arange(8) * 3)
    assert_stores(log, reward=reward, episode=lambda log: log["T °C"].to_numpy() > 24)
    assert log.reset_index(drop=True).equals(frame())
    assert_stores(saved(GERMAN), episode=lambda log: pd.to_datetime(log["time"]).dt.second // 4)


def test_dict_observations_take_a_list_for_each_key():
    space = spaces.Dict({"on": spaces.MultiBinary(1), "gear": spaces.Discrete(3), "grid": spaces.Box(0, 1, (2, 2))})
    model = small(Spaces(space, spaces.Box(0, 10, (1,))))
    names = {"grid": ["d", "c", "b", "a"], "gear": "g", "on": ["pump"]}
    text = "a,b,c,d,g,pump,u\n1,2,3,4,0,TRUE,10.001\n5,6,7,8,2,FALSE,0\n"
    model.add_log(io.StringIO(text), names, "u", "a")
    assert stored(model)[0].tolist() == pytest.approx([0, 4, 3, 2, 1, 1, 1, 1, 2, 8, 7, 6, 5, 0, 0, 0.99])
    with pytest.raises(ValueError, match=r"'g' must be whole numbers inside Discrete\(3\), got 3.0 in line 3"):
        model.add_log(io.StringIO(text.replace(",2,F", ",3,F")), names, "u", "a")
    with pytest.raises(ValueError, match=r"dict of lists with the keys \['gear', 'grid', 'on'\]"):
        model.add_log(io.StringIO(text), list("abcdgu"), "u", "a")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("x,u\n1.234,0\n2,0\n", 1.234),
        ("x;u\n1,234;0\n2;0\n", 1.234),
        ("x;u\n1.234;0,5\n2;0\n", 1234),
        ("x;u\n1.234;0.5\n2;0\n", 1.234),
        ("x;u\n1.234;0\n2.000.000;0\n", 1234),
        ('x,u\n"1,234",0.5\n2,0\n', 1234),
        ("x\tu\n1,234\t0\n0,125\t0\n", 1.234),
        ("x;u;day\n1,234;0;1.2.2031\n2;0;1.2.2031\n", 1.234),
    ],
)
def test_number_that_could_be_either_is_read_as_the_rest_of_the_file(text, value):
    rows, _ = added(text.encode(), observations=["x"] * 3, reward="u", episode=None)
    assert rows[0][0] == pytest.approx(value)


PLAIN = {"observations": ["x"] * 3, "reward": "u", "episode": None}
FAULTS = [
    (b"x;u\n7;0\n1.234;0\n", PLAIN, "'x' has '1.234' in line 3 of the file, which is ambiguous"),
    (b"x\tu\n1,234\t0\n7\t0\n", PLAIN, "'x' has '1,234' in line 2 of the file, which is ambiguous"),
    (b"x,u\n1,5,0,25\n2,5,0,5\n", PLAIN, "Line 2 of the file cannot be read: it has 4 fields, and the header has 2"),
    (b"x,u,x\n1,0,2\n3,0,4\n", PLAIN, "2 columns are named 'x', and they differ"),
    (b"x,u\n1,0\nu,x\n0,1\n", PLAIN, "Line 3 of the file is a second header"),
    (b"x,u\nOn,0\nOff,0\n", PLAIN, "'x' has 'On' in line 2 of the file, and no number in any row"),
    (b"x,u\n1,0\n,0\n1,0\n", PLAIN, "of its 3 rows, 1 lack a value"),
    (b"x,u\n", PLAIN, "the log has 0"),
    (b"", PLAIN, "No line at the top of the file names any of the columns"),
    (b"1,0\n2,0\n", PLAIN, "If it has no header"),
    (b"PK\x03\x04" + bytes(range(256)), PLAIN, "is no CSV file"),
    (b"Title\n\n" + changed(5, "u", "1,5"), {}, "'u' must be finite and inside Box(-1.0, 1.0, (1,), float32), got 1.5"),
    (b"Title\n\n" + changed(5, "flow", "1e39"), {}, "'flow' must be finite in float32, got 1e+39 in line 9 of"),
    (changed(2, "flow", "0.25"), {}, "'flow' has '0.25' in line 4 of the file, though it has a decimal comma"),
    (changed(2, "flow", "12 bar"), {}, "'flow' has '12 bar' in line 4 of the file, which is not a number"),
    (changed(2, "batch", '"B0'), {}, "Line 4 of the file cannot be read: a quotation mark is not closed"),
    (FILES["titles"], {"reward": "flows"}, "no column 'flows' in line 6 of the file. Did you mean 'flow'?"),
    (FILES["clean"], {"episode": "time"}, "8 start an episode"),
    (frame(), {"episode": "lot"}, "no column 'lot' in the data frame"),
    (frame().assign(u=[0] * 7 + [2]).set_index("time"), {}, "got 2.0 in row 2031-03-04 10:00:07 of the data frame"),
    (frame().assign(r=pd.Timestamp(0)), {}, "'r' must hold real numbers, got datetime64"),
    (frame(), {"reward": lambda log: np.diff(log["r"])}, "for each of the 8 rows, got the shape (7,)"),
    (frame(), {"reward": np.zeros(8)}, "reward must be a column's name or a function"),
    (frame(), {"observations": SEEN[:2]}, "observations must name 3 columns"),
    (frame(), {"observations": set(SEEN)}, "observations must be a list of column names"),
    (pd.concat([frame()] * 70), {}, "420 rows, and the buffer holds 400"),
    (ROWS, {}, "source must be a CSV file or a pandas DataFrame, got a list"),
]


@pytest.mark.parametrize(("source", "columns", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_fault_is_named_and_nothing_is_stored(source, columns, message):
    model = small(Ledger())
    with pytest.raises(ValueError, match=re.escape(message)):
        model.add_log(io.BytesIO(source) if isinstance(source, bytes) else source, **COLUMNS | columns)
    assert model.replay_buffer.size() == 0


def test_function_that_trips_over_text_is_told_why():
    with pytest.raises(TypeError, match="'r' has '12 bar' in line 4"):
        added(changed(2, "r", "12 bar"), reward=lambda log: log["r"] / 2)
