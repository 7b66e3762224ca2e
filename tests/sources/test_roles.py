"""Each list is read right and quietly, or with a message whose advice works."""

import re
import shlex

import pytest

from loader_client import LoaderError
from tests.support import sources
from tests.support.sources import confirming, first, table_of

BOX = {"box": [10, 20, 40, 60]}
POINTS = {"landmarks": [[10, 20], [40, 60], [30, 50]]}


@pytest.fixture
def write(tmp_path):
    """Takes the lines with ` / ` between them."""
    sources.images(tmp_path, "a.png b.png c.png #d.png")
    return lambda lines, name="train.csv": sources.write(tmp_path, lines.split(" / "), name)


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ("file,bbox_x_min,bbox_y_min,bbox_x_max,bbox_y_max / a.png,10,20,40,60", BOX),
        ("XMax,YMax,XMin,YMin,ImageID / 40,60,10,20,a", BOX),
        ("file,x1,y1,w,h / a.png,10,20,30,40", BOX),
        ("file,x_center,y_center,width,height / a.png,25,40,30,40", BOX),
        ('file,bbox_xywh / a.png,"[10, 20, 30, 40]"', BOX),
        (
            "filename,width,height,class,xmin,ymin,xmax,ymax / a.png,100,80,cat,10,20,40,60",
            BOX | {"label": 0, "values": [100, 80]},
        ),
        (
            "file,leftEyeX,leftEyeY,rightEyeX,rightEyeY,noseX,noseY / a.png,10,20,40,60,30,50",
            POINTS,
        ),
        ("file,x0,x1,x2,y0,y1,y2 / a.png,10,40,30,20,60,50", POINTS),
        ('file,keypoints / a.png,"[[10, 20], [40, 60], [30, 50]]"', POINTS),
        (
            "scorer,me,me,me,me,me,me / bodyparts,ear,ear,paw,paw,tail,tail / coords,x,y,x,y,x,y"
            " / a.png,10,20,40,60,30,50",
            POINTS,
        ),
        ("a.png 10 20 2 40 60 1 30 50 2 / b.png 11 21 2 0 0 0 31 51 1", POINTS),
        ("file,class_name,class_id / a.png,ant,1 / b.png,zebra,0", {"label": 1}),
        ("file,label,is_blurred / a.png,3,True / b.png,4,False", {"label": 3, "attributes": [1]}),
        ("file,tags / a.png,\"['sky', 'sea']\" / b.png,['road']", {"attributes": [0, 1, 1]}),
        ("file,caption / a.png,A dog on a mat / b.png,Two cats", {"caption": "A dog on a mat"}),
        ("file,label,stage / a.png,3,val / b.png,4,train", {"label": 3, "split": 1}),
        ("file,weight / ,kg / a.png,2.5 / b.png,3.5", {"values": [2.5]}),
        ("file,,label, / a.png,,3, / b.png,,4,", {"label": 3}),
        ('file,note,label / a.png,"two\nlines",3 / b.png,,4', {"label": 3}),
        ("file,label / #d.png,3 / # Put aside / a.png,4", {"label": 3}),
        ('file,price / a.png,"1,250.50" / b.png,"12,000"', {"values": [1250.5]}),
        ("file;price / a.png;1.250,50 / b.png;12.000", {"values": [1250.5]}),
        ("file,label,shot_id,taken / a.png,3,2007_32,2007-01-02", {"label": 3}),
        ("1 a.png 7 / 2 b.png 5", {"label": 7}),
        ("id,label / a,3 / b,4", {"label": 3}),
        ("a.png.png 3 / b.png.png 4", {"label": 3}),
        (
            '{"file_name": "a.png", "text": "A dog"} / {"file_name": "b.png", "text": "Rain"}',
            {"text": "A dog"},
        ),
        ("file;price / a.png;1 250 / b.png;12 000", {"values": [1250]}),
        (
            '{"file_name": "a.png", "text": "0120"} / {"file_name": "b.png", "text": "77"}',
            {"text": "0120"},
        ),
        ("a Boeing 737 / b A320 / c Boeing 737", {"label": 1}),
        ('[{"image": "a.png", "box": {"x": 10, "y": 20, "w": 30, "h": 40}}]', BOX),
    ],
)
def test_a_clean_list_is_read_quietly(write, lines, wanted):
    table = table_of(write(lines))
    assert (first(table), table.warnings, table.problems) == (wanted, [], [])
    assert re.search(rb"/(a|#d)\.png$", table.references["image"][0])


@pytest.mark.parametrize(
    ("lines", "cause", "guessed", "other", "then"),
    [
        (
            "file,xmin,ymin,xmax,ymax / a.png,.1,.25,.4,.75",
            "fractions",
            BOX,
            "--assume coordinates=pixels",
            {"box": [0.1, 0.25, 0.4, 0.75]},
        ),
        (
            "file,left %,top %,width %,height % / a.png,10,25,30,50",
            "percent",
            BOX,
            "--assume coordinates=pixels",
            {"box": [10, 25, 40, 75]},
        ),
        (
            'file,bbox / a.png,"[10, 20, 30, 40]"',
            "corners",
            {"box": [10, 20, 30, 40]},
            "--assume box=xywh",
            BOX,
        ),
        (
            "file,p1,p2,p3,p4,p5,p6 / a.png,10,20,40,60,30,50",
            "no op would move",
            {"values": [10, 20, 40, 60, 30, 50]},
            "--column 2-7=landmarks",
            POINTS,
        ),
        (
            "a.png 10 20 2 40 60 1",
            "visibility",
            {"landmarks": [[10, 20], [40, 60]]},
            "--assume points=xy",
            {"landmarks": [[10, 20], [2, 40], [60, 1]]},
        ),
        (
            "file,labels / a.png,sky sea / b.png,sky / c.png,sea",
            "several names",
            {"attributes": [1, 1]},
            "--column labels=label",
            {"label": 2},
        ),
        (
            "file,label,category / a.png,3,7 / b.png,4,8",
            "could be the class too",
            {"label": 3, "values": [7]},
            "--column category=label --column label=skip",
            {"label": 7},
        ),
        (
            'file,price / a.png,"1,250" / b.png,7',
            "thousands",
            {"values": [1250]},
            "--assume decimal=comma",
            {"values": [1.25]},
        ),
        (
            "file,location / a.png,20 120 / b.png,30 130",
            "blanks between its digits",
            {"values": [20120]},
            "--column location=landmarks",
            {"landmarks": [[20, 120]]},
        ),
        (
            "file,box / a.png,110 120 130 140",
            "corners",
            {"box": [110, 120, 130, 140]},
            "--assume box=xywh",
            {"box": [110, 120, 240, 260]},
        ),
        (
            'file,labels / a.png,"1,2" / b.png,3',
            "several names",
            {"attributes": [1, 1, 0]},
            "--column labels=values",
            {"values": [1.2]},
        ),
        (
            'file,label / a.png,"1,2" / b.png,3',
            "decimal marks",
            {"values": [1.2]},
            "--column label=tags",
            {"attributes": [1, 1, 0]},
        ),
        (
            "file,nose_row,nose_col / a.png,20,70",
            "no op would move",
            {"values": [20, 70]},
            "--column 2-3=landmarks",
            {"landmarks": [[70, 20]]},
        ),
        (
            "file,x,y,w,h / ,%,%,%,% / a.png,10,25,30,50",
            "percent",
            BOX,
            "--assume coordinates=pixels",
            {"box": [10, 25, 40, 75]},
        ),
        (
            "file,x (mm),y (mm) / a.png,10,25",
            "in mm",
            {"landmarks": [[10, 25]]},
            "--assume coordinates=percent",
            {"landmarks": [[10, 20]]},
        ),
        (
            "no,file,label / #1,a.png,3 / 2,b.png,4",
            "starts with #",
            {"label": 4, "values": [2]},
            "--assume hash=sample --column no=skip",
            {"label": 3},
        ),
        (
            "center,left,right,steering / a.png,b.png,c.png,.5",
            "columns of paths",
            {"values": [0.5]},
            "--column left=text --column right=skip",
            {"values": [0.5], "left": "b.png"},
        ),
    ],
)
def test_a_guess_is_warned_of_and_either_flag_settles_it(write, lines, cause, guessed, other, then):
    table = table_of(file := write(lines))
    (warning,) = table.warnings
    assert first(table) == guessed and cause in warning and str(file) in warning
    for words, wanted in (confirming(warning), guessed), (other.split(), then):
        told = table_of(file, *words)
        assert (first(told), told.warnings) == (wanted, [])


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ("a.png 3 10 20 40 60 / b.png 1 12 22 44 66", BOX | {"label": 3}),
        ("a.png,10,20,40,60,dog / b.png,12,22,44,66,cat", BOX | {"label": 1}),
        ("file,x1,y1,x2,y2 / a.png,10,20,40,60", BOX),
    ],
)
def test_the_flags_that_a_refusal_suggests_work(write, lines, wanted):
    with pytest.raises(LoaderError, match=r"train\.csv:1: ") as refusal:
        table_of(file := write(lines))
    flags = re.search(r"(--(column|assume) [\w=-]+ ?)+", str(refusal.value))[0]
    told = table_of(file, *shlex.split(flags))
    assert (first(told), told.warnings) == (wanted, [])


@pytest.mark.parametrize("gap", [",", "nan,NaN", "-1,-1", "-999,-999", "0,0"])
def test_a_missing_point_is_unlabelled(write, gap):
    file = write(f"file,ear_x,ear_y,paw_x,paw_y / a.png,{gap},5,0 / b.png,1,2,3,4")
    table = table_of(file)
    assert table.columns["labelled"].tolist() == [[False, True], [True, True]]
    assert len(table.warnings) == (gap == "0,0")
    assert table_of(file, "--assume", "zeros=points").columns["labelled"].all() == (gap == "0,0")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("a.png 3,seen / b.png 4,seen", "is read as one class"),
        ("a.png b.png,seen / b.png c.png,seen", "is read as one class"),
        ("file,label,price / a.png,3,$12.50 / b.png,4,$7", "numbers with units"),
        ("file,label,neckline / a.png,3,60_30_1 / b.png,4,-1_-1_-1", "several numbers"),
        ("file,label,region / a.png,3,1-2-15-18 / b.png,4,1&2_15&18", "several numbers"),
        ("file,label,corner / a.png,3,60|30 / b.png,4,7.5|2", "several numbers"),
    ],
)
def test_cells_that_hide_numbers_or_paths_are_warned_of(write, lines, cause):
    (warning,) = table_of(file := write(lines)).warnings
    assert cause in warning and not table_of(file, *confirming(warning)).warnings


def test_words_that_differ_in_each_row_may_be_no_classes(write):
    file = write(" / ".join(f"a.png word{at}" for at in range(30)))
    (warning,) = table_of(file).warnings
    assert "nearly every row" in warning and not table_of(file, *confirming(warning)).warnings


def test_codes_that_would_be_one_number_are_warned_of(write):
    file, names = write("a.png 007 / b.png 7"), write("007 / 7", "names.txt")
    assert "'007' and '7' are read as one class" in table_of(file).warnings[0]
    told = table_of(file, "--classes", names)
    assert (told.columns["label"].tolist(), told.warnings) == ([0, 1], [])


def test_a_told_box_goes_by_a_size_in_its_names(write):
    file = write("file,BX,BY,Width,Height / a.png,10,20,30,40")
    assert first(table_of(file, "--column", "2-5=box")) == BOX


@pytest.mark.parametrize("none", ["0,0,0,0", "-1,-1,-1,-1"])
def test_a_box_that_stands_for_none_skips_its_sample(write, none):
    file = write(f"file,xmin,ymin,xmax,ymax / a.png,{none} / b.png,10,20,40,60")
    assert first(table := table_of(file)) == BOX and "zeros=points" in str(*table.problems)
    assert len(table_of(file, "--assume", "zeros=points")) == 2


@pytest.mark.parametrize("key", ["id", "image_id"])
def test_a_join_goes_by_the_images_id_and_not_the_rows(write, key):
    images = write(f"{key},file_name / 1,a.png / 2,b.png", "images.csv")
    labels = write("id,image_id,category_id / 1,2,5 / 2,1,7", "labels.csv")
    assert table_of(images, "--list", labels).columns["label"].tolist() == [7, 5]


def test_under_like_a_class_goes_by_its_name_where_its_id_differs(write):
    train = write("file,class_id,class_name / a.png,0,cat / b.png,1,dog")
    val = write("file,class_id,class_name / a.png,1,cat / b.png,0,dog / c.png,2,ant", "val.csv")
    table = sources.labels(val, like=train)
    assert table.columns["label"].tolist() == [0, 1] and "'ant'" in str(*table.problems)


def test_a_further_path_beside_a_told_target_has_one_warning(write):
    file, told = write("center,left,right / a.png,b.png,c.png"), ("--column", "left=target_image")
    (warning,) = table_of(file, *told).warnings
    assert not table_of(file, *told, *confirming(warning)).warnings


def test_an_empty_column_of_classes_is_no_field(write):
    assert table_of(write("file,label,age / a.png,,3 / b.png,,4")).keys == ["image", "values"]


def test_a_pair_that_a_spreadsheet_took_for_one_cell_is_a_pair(write):
    assert table_of(write('"a.png b.png" / "b.png c.png"')).paths == ["a.png", "b.png"]


@pytest.mark.parametrize("above", ["// Exported", "# Exported", "```json"])
def test_json_under_a_comment_is_named_as_such(write, above):
    with pytest.raises(LoaderError, match=r"csv:1: this is not whole JSON"):
        table_of(write(above + ' / {"file_name": "a.png", "label": 1}'))


def test_a_class_keeps_its_id_and_gets_its_name(write):
    table = table_of(write("file,ClassId,ClassName / a.png,2,ant / b.png,0,zebra"))
    assert table.columns["label"].tolist() == [2, 0]
    assert table.names["label"] == ["zebra", "1", "ant"]


def test_labels_and_a_partition_join_on_an_id(write):
    files = write("1 a.png / 2 b.png / 3 c.png", "images.txt")
    others = ["--list", write("3 9 / 1 7 / 2 8", "image_class_labels.txt")]
    others += ["--list", write("1 1 / 2 0 / 3 1", "train_test_split.txt")]
    assert "--assume train=1" in table_of(files, *others).warnings[0]
    table = table_of(files, *others, "--assume", "train=1")
    assert (table.columns["label"].tolist(), table.splits.tolist()) == ([7, 8, 9], [0, 2, 0])
    assert not table.warnings


def test_an_id_that_fits_two_files_is_skipped_until_the_ending_is_told(write, tmp_path):
    sources.images(tmp_path, "a.jpg")
    (problem,) = table_of(file := write("id,label / a,3 / b,4")).problems
    assert "--assume ending=.jpg" in problem.message and problem.line == 2
    assert table_of(file, "--assume", "ending=.jpg").paths == ["a.jpg", "b.png"]


@pytest.mark.parametrize("tail", ["#0", "?raw=1"])
def test_what_stands_behind_a_files_ending_is_named(write, tail):
    with pytest.raises(LoaderError, match=re.escape(f"Remove '{tail}'")):
        table_of(write(f"a.png{tail}\tA dog on a mat . / b.png{tail}\tTwo cats asleep ."))


def test_an_old_encoding_is_a_guess(write):
    (file := write("")).write_bytes("file,label\na.png,猫\nb.png,犬\n".encode("shift_jis"))
    assert "--assume encoding=" in table_of(file).warnings[0]
    told = table_of(file, "--assume", "encoding=shift_jis")
    assert (told.names["label"], told.warnings) == (["犬", "猫"], [])


def test_like_passes_an_assumption_on(write):
    train = write('file,bbox / a.png,"[10, 20, 5, 5]"')
    other = write('file,bbox / a.png,"[10, 20, 30, 40]"', "val.csv")
    with sources.store_of(train) as store, sources.store_of(other, "--like", store.folder) as val:
        assert val.column("box").tolist() == [BOX["box"]] and not val.description.notes


@pytest.mark.parametrize(
    "word", ["box", "box=corners", "colour=red", "bits=0", "encoding=latin-99"]
)
def test_a_malformed_assumption_is_refused(word):
    with pytest.raises(LoaderError, match="--assume .* must be"):
        sources.spec_of("absent.csv", "--assume", word)


@pytest.mark.parametrize(
    ("cells", "is_doubted"),
    [
        ("7KX42 AB123 Q9-77B", True),
        ("one two three four five six seven eight nine ten eleven twelve", True),
        (" ".join(f"{at * 613:04}" for at in range(14)), True),
        (" ".join(f"{at:04}" for at in range(14)), False),
        ("cat dog bird fish", False),
        ("class1 class2 class3", False),
        ("n01440764 n01443537 n01484850", False),
    ],
)
def test_words_that_never_repeat_are_doubted_if_they_are_many_or_codes(tmp_path, cells, is_doubted):
    rows = [f"{at}.jpg,{cell}" for at, cell in enumerate(cells.split())]
    for lines in rows, ["file,target", *rows]:
        warnings = sources.labels(sources.write(tmp_path, lines)).warnings
        assert ["=text" in each for each in warnings] == [True] * is_doubted


def test_one_row_against_corners_is_enough_for_a_doubt(tmp_path):
    rows = [f"{at}.jpg,5,6,30,40" for at in range(9)]
    assert not sources.labels(sources.write(tmp_path, rows), columns="2-5=box").warnings
    file = sources.write(tmp_path, [*rows, "9.jpg,50,6,30,40"])
    (warning,) = sources.labels(file, columns="2-5=box").warnings
    assert "1 of 10 rows" in warning and "--assume box=xyxy" in warning and "xywh" in warning
    told = sources.labels(file, columns="2-5=box", assume=("box=xywh",))
    assert (told.columns["box"][9].tolist(), told.warnings) == ([50, 6, 80, 46], [])


def test_masks_in_run_length_code_are_offered_as_text(tmp_path):
    rows = ["file,label,pixels", "a.jpg,1,10 3 110 3 210 4", "b.jpg,2,7 2 107 2"]
    (warning,) = sources.labels(sources.write(tmp_path, rows)).warnings
    assert "--column pixels=text" in warning


@pytest.mark.parametrize("layout", ["file,label\n{0}.jpg,{1}", "{0}.jpg {1}", "{1},{0}.jpg"])
def test_one_image_for_each_class_is_read_and_quiet_once_the_classes_are_known(tmp_path, layout):
    *header, row = layout.split("\n")
    names = [f"{letter}bird" for letter in "abcdefghijklmn"]
    file = sources.write(tmp_path, header + [row.format(*each) for each in enumerate(names)])
    table = sources.labels(file)
    assert table.columns["label"].tolist() == [*range(14)] and "differs" in table.warnings[0]
    assert "--column label=text" not in table.warnings[0]
    known = sources.write(tmp_path, names, "names.txt")
    assert not sources.labels(file, classes=str(known)).warnings
    assert not sources.labels(file, like=file).warnings


def test_words_are_joined_on_an_id(tmp_path):
    paths = sources.write(tmp_path, ["1 a.jpg", "2 b.jpg"], "images.txt")
    words = sources.write(tmp_path, ["2 black cat", "1 dog"], "labels.txt")
    table = sources.labels(paths, words)
    assert (table.columns["label"].tolist(), table.names["label"]) == ([1, 0], ["black cat", "dog"])


@pytest.mark.parametrize("name", ["label", "labels", "scores"])
@pytest.mark.parametrize("spelling", ['"[{}, {}, {}]"', "{} {} {}"])
@pytest.mark.parametrize("rows", [[(0.25, 0.5, 0.25), (1, 0, 0)], [(0.5, 7.25, 3), (1, 2, 3)]])
def test_lists_with_fractions_are_numbers_and_no_tags(tmp_path, name, spelling, rows):
    lines = [f"{at}.jpg,{spelling.format(*row)}" for at, row in enumerate(rows)]
    file = sources.write(tmp_path, [f"file,{name}", *lines])
    table = sources.labels(file)
    assert table.columns["values"].tolist() == list(map(list, rows))
    assert [confirming(each) for each in table.warnings] == [["--column", f"{name}=values"]] * (
        sum(rows[0]) != 1
    )
    assert not sources.labels(file, columns=f"{name}=values").warnings


@pytest.mark.parametrize("cells", ["[250.1,401.9] [250.1]", "['0.25','0.75'] ['0.5','0.5']"])
def test_fractions_in_lists_of_several_lengths_or_in_quotes_are_doubted(tmp_path, cells):
    rows = [f'{at}.jpg,"{cell}"' for at, cell in enumerate(cells.split())]
    file = sources.write(tmp_path, ["file,label", *rows])
    (warning,) = sources.labels(file).warnings
    assert confirming(warning) == ["--column", "label=tags"]
