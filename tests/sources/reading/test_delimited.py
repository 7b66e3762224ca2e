"""Lists fall into the same cells however they were saved, or are refused."""

import csv
import io
import random

import pytest

from loader_client.protocol.errors import LoaderError
from loader_server.sources.reading import delimited
from loader_server.sources.reading.rows import Request
from tests.support.sources import labels_of, refusal, write


def read(folder, text, format_name=None, **assumed):
    (folder / "list").write_text(text)
    request = Request(str(folder / "list"), str(folder), format_name, assumed)
    return delimited.read(request)


def shown(rows):
    """Return the names and each row, with bars between the cells."""
    table = [rows.table.column_names, *(row.values() for row in rows.table.to_pylist())]
    return ["|".join(row) for row in table]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("my a.jpg sea lion\nb.jpg cat # sure", ["1|2", "my a.jpg|sea lion", "b.jpg|cat"]),
        ("a.jpg cat 3 val\nb.jpg ant 4 test", ["1|2|3|4", "a.jpg|cat|3|val", "b.jpg|ant|4|test"]),
        ("a sea lion\nb cat", ["1|2", "a|sea lion", "b|cat"]),
        ("a.jpg cat red\nb.jpg dog tan", ["1|2|3", "a.jpg|cat|red", "b.jpg|dog|tan"]),
        ("path label\na.jpg sea lion", ["path|label", "a.jpg|sea lion"]),
        ("a b.jpg my masks/a.png", ["1|2", "a b.jpg|my masks/a.png"]),
        ("a.jpg a dog, running\nb.jpg a cat", ["1|2", "a.jpg|a dog, running", "b.jpg|a cat"]),
        ('a.jpg a "big" dog\nb.jpg "a cat"', ["1|2", 'a.jpg|a "big" dog', "b.jpg|a cat"]),
        ("1 my a.jpg\n2 b.jpg", ["1|2", "1|my a.jpg", "2|b.jpg"]),
        ("1 5\n2 7", ["1|2", "1|5", "2|7"]),
        ("id,label\na,cat", ["id|label", "a|cat"]),
        ("path,tags\na.jpg,1 2 3", ["path|tags", "a.jpg|1 2 3"]),
        ("'a, b.jpg','cat'", ["1|2", "a, b.jpg|cat"]),
        ('a.jpg\t"Hi, he said\nb.jpg\t12"', ["1|2", 'a.jpg|"Hi, he said', 'b.jpg|12"']),
        ("My cats\n\nfile;age\n;years\na.jpg;2,5;;\nfile;age", ["file|age", "a.jpg|2,5"]),
        ("file,age,note\na.jpg,1\nb.jpg,2", ["file|age|note", "a.jpg|1|", "b.jpg|2|"]),
        ("file,label\n,cat\nb.jpg,dog", ["file|label", "|cat", "b.jpg|dog"]),
        ("a.xyz 1\nb.jpg 2", ["1|2", "a.xyz|1", "b.jpg|2"]),
        ("# path,age\na.jpg,3\n#b.jpg,4", ["path|age", "a.jpg|3"]),
        ('"file" "n"\n"1" "a.jpg" 3', ["Unnamed: 0|file|n", "1|a.jpg|3"]),
        ("0,1\na.jpg,3", ["1|2", "a.jpg|3"]),
        ("2\nBald Young\na.jpg -1  1", ["Unnamed: 0|Bald|Young", "a.jpg|-1|1"]),
        (
            "scorer,me,me,me,me\nparts,ear,,paw,\ncoords,x,y,x,y\na.jpg,1,2,3,4",
            ["coords|ear_x|ear_y|paw_x|paw_y", "a.jpg|1|2|3|4"],
        ),
    ],
)
def test_rows_fall_into_their_cells(tmp_path, text, expected):
    rows = read(tmp_path, text)
    assert shown(rows) == expected and not rows.faults


@pytest.mark.parametrize("seed", range(6))
def test_what_the_csv_module_writes_comes_back(tmp_path, seed):
    generator, out = random.Random(seed), io.StringIO()
    pieces = ["a", "é", " b", ",", ";", '"', "'", "\n", "\n\n", "\n# ", "1.5", "|"]
    texts = ["".join(generator.choices(pieces, k=generator.randrange(6))) for _ in range(500)]
    rows = [[f"my {row}.png", text.strip(), str(row)] for row, text in enumerate(texts)]
    rows = [row[::-1] if seed % 2 else row for row in [["file", "caption", "age"], *rows]]
    quoting = generator.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    csv.writer(out, delimiter=",;\t"[seed % 3], quoting=quoting).writerows(rows)
    found = read(tmp_path, out.getvalue())
    assert shown(found) == ["|".join(row) for row in rows] and not found.faults


def test_a_row_of_another_width_stays_with_its_line_and_a_fault(tmp_path):
    rows = read(tmp_path, "a.jpg 1 2\n\nb.jpg 1\nc.jpg 1 2 3\nd.jpg 1 2\ne.jpg 3 4")
    assert rows.lines.tolist() == [1, 3, 4, 5, 6] and list(rows.faults) == [1, 2]


def test_a_file_tells_its_name_from_an_id_or_a_comment(tmp_path):
    for name in "1 a.jpg", "#b.jpg":
        (tmp_path / name).touch()
    assert shown(read(tmp_path, "1 a.jpg 5")) == ["1|2", "1 a.jpg|5"]
    assert shown(read(tmp_path, "#b.jpg 6\n#c.jpg 7")) == ["1|2", "#b.jpg|6"]


def test_the_hints_have_the_decimal_mark_and_the_units(tmp_path):
    hints = read(tmp_path, "file;x;y\n;%;px\na.jpg;1,5;1.250").hints
    assert (hints["x"].unit, hints["y"].unit, hints["y"].decimal) == ("%", "px", "comma")


@pytest.mark.parametrize(
    ("text", "words", "flags", "row"),
    [
        ("a.jpg 1,5 2,5", "1: .*decimal=comma", {"decimal": "comma"}, "a.jpg|1,5|2,5"),
        ("a.jpg\t1,5\t2,5", "1: .*decimal=comma", {"decimal": "comma"}, "a.jpg|1,5|2,5"),
        ("n,file\n1,a.jpg\n#2,a.jpg", "3: .*hash=sample", {"hash": "sample"}, "#2|a.jpg"),
        ("n,file\n1,a.jpg\n#2,a.jpg", "3: .*hash=comment", {"hash": "comment"}, "1|a.jpg"),
        ("a.jpg;1.250", " .*decimal=comma", {"decimal": "comma"}, "a.jpg|1.250"),
        ("Cats and dogs, all\na.jpg,1", "1: .*--format csv", {"format_name": "csv"}, "a.jpg|1"),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(tmp_path, text, words, flags, row):
    (tmp_path / "a.jpg").touch()
    with pytest.raises(LoaderError, match=f"list:{words}"):
        read(tmp_path, text)
    assert shown(read(tmp_path, text, **flags))[-1] == row


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# nothing\n,,", "no samples"),
        ("file,label", "no samples"),
        pytest.param("a.jpg" + " 1" * 40_000, "40,001 columns, past the limit", id="wide"),
        ("file,x,x\na.jpg,1,2", "list:1: two columns are called x"),
        ("file,x,y\na.jpg,1,2,3,4", "list:1: .*a name for each of the 5"),
        ("a.jpg 1,2,3,4,0 5,6,7,8,1", "keras-yolo3"),
        ("Car 0.00 0 -1.5 1 2 3 4 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5", "KITTI"),
        ("".join(f"a.jpg{' 1' * count}\n" for count in range(2, 9)), "DataLoader"),
    ],
)
def test_other_lists_are_refused(tmp_path, text, words):
    with pytest.raises(LoaderError, match=words):
        read(tmp_path, text)


def test_the_format_class_joins_words_but_no_numbers(tmp_path):
    assert shown(read(tmp_path, "a.jpg Boeing 747", "class"))[1] == "a.jpg|Boeing 747"
    assert shown(read(tmp_path, "a.jpg cat 1 2", "class"))[1] == "a.jpg|cat|1|2"


def test_vias_csv_is_refused_by_its_name(tmp_path):
    lines = ["filename,region_count,region_shape_attributes", "a.jpg,1,{}"]
    assert "VIA's CSV" in refusal(labels_of, write(tmp_path, lines))
