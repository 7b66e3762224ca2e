"""JSON Lines and lists of objects are read, and other tools' files are named."""

import json

import pytest

from loader_client.protocol.errors import LoaderError
from loader_server.sources.reading import foreign, records
from loader_server.sources.reading.rows import Request

SAMPLES = [{"file": f"{number}.png", "label": f"0{number}"} for number in range(3)]


def read(folder, text):
    (folder / "a").write_text(text)
    request = Request(str(folder / "a"), str(folder))
    return records.read(request)


@pytest.mark.parametrize("text", [json.dumps(SAMPLES), ",\n\n".join(map(json.dumps, SAMPLES))])
def test_values_stay_typed(tmp_path, text):
    rows = read(tmp_path, text)
    assert rows.table.to_pylist() == SAMPLES and not rows.hint("label").is_written


def test_a_broken_line_costs_only_itself(tmp_path):
    rows = read(tmp_path, "\n".join([json.dumps(SAMPLES[0]), "", "oops", "[1]", "{}"]))
    assert rows.lines.tolist() == [1, 3, 4, 5] and list(rows.faults) == [1, 2]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"version": "5", "shapes": [], "imagePath": "a.jpg"}, "LabelMe"),
        ({"a.jpg9": {"regions": [{"shape_attributes": {}}]}}, "VIA"),
        ([{"annotations": [{"result": [{"from_name": "label"}]}]}], "Label Studio"),
        ([{"image": "a.jpg", "annotations": [{"coordinates": {"x": 1}}]}], "CreateML"),
        ({"a.jpg": "cat"}, "neither COCO's.*DataLoader"),
        ([], "neither COCO's"),
    ],
)
def test_other_json_is_refused(tmp_path, value, words):
    with pytest.raises(LoaderError, match=words):
        read(tmp_path, json.dumps(value, indent=1))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("<annotation><object><polygon>\n<pt><x>1</x></pt>", "LabelMe's XML"),
        ("684,8,273,116,1,4,0,0\r\n", "VisDrone's format"),
        ("gsd:0.1\n1 2 3 4 5 6 7 8 small-vehicle 0\n", "DOTA's format"),
        ("0 0.5 0.5 0.1 0.1\n", None),
    ],
)
def test_a_stray_label_file_is_named(tmp_path, text, name):
    (tmp_path / "a").write_text(text)
    assert foreign.name_of(str(tmp_path / "a")) == name
