import io

import numpy as np
import pandas as pd
import pytest

from jaxelman.files.tables import read_table

ONE, TWO = [[0.5], [-1], [0.25]], [[0.5, 1], [-2, 0.25]]
OCTAVE = "# name: {}\n# type: matrix\n# rows: 3\n# columns: 1\n 0.5\n -1\n 0.25\n\n\n"


@pytest.mark.parametrize(
    "text",
    [
        "0.5\n-1\n1/4\n\n\n",
        "u\n0.5\n–1\n0.25",
        "Channel 1\r\r\n0.5\r\r\n-1\r\r\n0.25\r\r\n",
        "Measured on 02.01.2024, at gain 0.5\nvoltage\n0.5\n-1\n0.25",
        "Inputs\nu\n0.5\n-1\n0.25",
        "u\n(V)\n0.5\n-1\n0.25",
        "0,5\n-1\n0,25\n",
        "Spannung, in V\n0,5\n-1,0\n0,25\n",
        'u\n"0,5"\n-1\n"0,25"\n',
        "time,u\n0,0.5\n1,-1\n2,0.25\n",
        "u;Time (s)\n0,5;0\n-1;0,1\n0,25;0,2\n",
        "t\tu\ns\tV\n0\t0,5\n1\t-1\n2\t0,25\n",
        "date,u\n2024-01-01,0.5\n2024-01-02,-1\n2024-01-03,0.25\n",
        ",t,u\n0,0,0.5\n1,1,-1\n2,2,0.25\n",
        "u,date\n0.5,2024-01-01\n-1,2024-01-02\n0.25,2024-01-03\n",
        "# time u\n0 0.5\n1 -1\n2 0.25\n",
        '"u"\n"1" 0.5\n"2" -1\n"3" 0.25\n',
        OCTAVE.format("u"),
    ],
)
def test_one_input(text):
    assert read_table(text, 1).tolist() == ONE


@pytest.mark.parametrize(
    "text",
    [
        "0.5,1\n\n-2,0.25\n",
        "My input\r\n\r\nu1,u2\r\n0.5, 1\r\n-2, 1/4\r\n,\r\n",
        '"left";"right"\n0,5;1\n-2;0,25',
        "A title,\n,\n0.5,1\n-2,0.25\n",
        "sep=;\n0,5;1\n-2;0,25",
        "# written by savetxt\n  5e-1   1.0\n -2.0   2.5e-1 \n",
        "0.5\t1\t\n-2\t0.25\t\n",
        "Channel 1\tChannel 2\n0,5\t1\n-2\t0,25\n",
        "Channel 1  Channel 2\n0,5 1\n-2 0,25\n",
        '"left\n(V)",right\n0.5,1\n-2,0.25\n',
        ",0,1\n0,0.5,1.0\n1,-2.0,0.25\n",
        ",,\n,a,b\n,0.5,1\n,-2,0.25\n",
        '"","V1","V2"\n"1",0.5,1\n"2",-2,0.25\n',
        "T,P\n0.5,1\n-2,0.25\n",
        "０．５,１\n-2,0.25\n",
    ],
)
def test_two_inputs(text):
    assert read_table(text, 2).tolist() == TWO


@pytest.mark.parametrize("text", ["0\n0.5\n1e-05", "0,1\n1,2\n2,3", "0.0,1\n1,0", "0,1"])
def test_a_first_row_that_counts_from_zero_may_be_data(text):
    expected = np.loadtxt(io.StringIO(text), delimiter=",", ndmin=2)
    np.testing.assert_array_equal(read_table(text, expected.shape[1]), expected)


@pytest.mark.parametrize("value", "NA #DIV/0! #N/A pi/2 02-Jan Jan-02 O.5 abc - nan =A1 5%".split())
@pytest.mark.parametrize("row", range(3))
def test_a_spoilt_value_is_never_passed_over(value, row):
    cells = ["1", "2", "3"]
    cells[row] = value
    with pytest.raises(ValueError, match=f"line {row + 2} holds"):
        read_table("\n".join(["u", *cells]), 1)
    with pytest.raises(ValueError, match=f"line {row + 2} holds"):
        read_table("\n".join(["a,b", *(f"{cell},7" for cell in cells)]), 2)


@pytest.mark.parametrize(
    "text, columns, message",
    [
        ("NA\n1\n", 1, "line 1 holds 'NA'"),
        ("u\nabout 0.5\n1\n", 1, "line 2 holds 'about'"),
        ("l,2\n1,2\n", 2, "line 1 holds 'l'"),
        ("a,b\npi/2,pi\n1,2\n", 2, "line 2 holds 'pi/2'"),
        ("1\n\n2\n", 1, "line 2 holds ''"),
        ("u\n\n1\n2\n", 1, "line 2 holds ''"),
        ("1,2\n,\n3,4\n", 2, "line 2 holds ''"),
        ("1,2\n3\n", 2, "line 2 has 1 cells"),
        ("u\n", 1, "empty"),
        ("0,1\n1,0.5\n0,0.25\n1,-0.5\n", 2, "line 1 could be data, or the column numbers"),
        ("0,1\n1,0\n0,1\n1,1\n", 2, "line 1 could be data, or the column numbers"),
        ("1,0\n0,1\n1,1\n", 1, "a decimal or two columns"),
        ("time,u\n0,1\n1,2\n2,3\n", 2, "line 1 names the column 'time'"),
        ("time,u\n2,1\n1,2\n", 1, "line 3 has the time 1"),
        ("time,u\n0,1\n1,2\nTotal,3", 1, "line 4 holds 'Total'"),
        ("a\tb\n1,234\t2\n", 2, "line 2 holds '1,234', whose mark"),
        ("0,5;1.234\n", 2, "line 1 holds '1.234', whose mark"),
        (OCTAVE.format("t") + OCTAVE.format("u"), 1, "line 11 starts a second variable"),
        ("# name: u\n# type: double_range\n# base, limit, increment\n0 2 1\n", 3, "type double_r"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(text, columns, message):
    with pytest.raises(ValueError, match=message):
        read_table(text, columns)


@pytest.mark.parametrize("columns", [1, 2, 3])
@pytest.mark.parametrize("sep, decimal", [",.", ";,", "\t,", "\t.", ",,"])
@pytest.mark.parametrize("index, header", [(True, True), (False, True), (False, False)])
def test_what_pandas_writes_is_read_whole_or_not_at_all(columns, sep, decimal, index, header):
    rng = np.random.default_rng(columns)
    values = rng.normal(size=(4, columns)) * 10.0 ** rng.integers(-9, 9, (4, columns))
    frame = pd.DataFrame(values, columns=[f"Channel {k}" for k in range(columns)])
    options = {"sep": sep, "decimal": decimal, "index": index, "header": header}
    np.testing.assert_array_equal(read_table(frame.to_csv(**options), columns), values)
    for row in range(4):
        holed = frame.copy()
        holed.iloc[row] = np.nan
        with pytest.raises(ValueError, match=f"line {row + 1 + header} holds ''"):
            read_table(holed.to_csv(**options), columns)
