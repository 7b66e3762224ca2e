"""Columns get their roles by their names, or are refused with flags that work."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import sources
from tests.support.sources import advice, first, labels_of, refusal

BOX = {"box": [10, 20, 40, 60]}
POINTS = {"landmarks": [[10, 20], [40, 60], [30, 50]]}
TWO_POINTS = {"landmarks": [[10, 20], [40, 60]]}


def write(folder, lines):
    return sources.write(folder, lines.split(" / "))


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ("file,bbox_x_min,bbox_y_min,bbox_x_max,bbox_y_max / a.png,10,20,40,60", BOX),
        ("XMax,YMax,XMin,YMin,ImageID / 40,60,10,20,a", BOX),
        ("file,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,classid / a.png,10,20,40,60,3", BOX | {"label": 3}),
        ("file,x_1,y_1,width,height / a.png,10,20,30,40", BOX),
        ("file,x_center,y_center,w,h / a.png,25,40,30,40", BOX),
        ("file,width,height,x,y,w,h / a.png,99,80,10,20,30,40", BOX | {"values": [99, 80]}),
        ('file,bbox_xywh / a.png,"[10, 20, 30, 40]"', BOX),
        ('[{"image": "a.png", "box": {"x": 10, "y": 20, "w": 30, "h": 40}}]', BOX),
        ("file,leftEyeX,leftEyeY,rightEyeX,rightEyeY / a.png,10,20,40,60", TWO_POINTS),
        ("file,x,y,w,h,x1,y1,x2,y2,x3,y3 / a.png,10,20,30,40,10,20,40,60,30,50", BOX | POINTS),
        ("file,x0,x1,x2,y0,y1,y2 / a.png,10,40,30,20,60,50", POINTS),
        ("file,a_x,a_y,a_v,b_x,b_y,b_v / a.png,5,6,0,3,4,2", {"landmarks": [[0, 0], [3, 4]]}),
        ("file,keypoints / a.png,10 20 40 60 30 50", POINTS),
        ("file,class_name,class_id / a.png,ant,1 / b.png,zebra,0", {"label": 1}),
        ("file,fine_label,n_labels / a.png,3,9", {"label": 3, "values": [9]}),
        ("file,target / a.png,0.5", {"values": [0.5]}),
        ("file,mass / a.png,1.6777217e7", {"values": [2**24]}),
        ('file,label / a.png,"[0.25, 0.75]"', {"values": [0.25, 0.75]}),
        ("file,label,is_blurred / a.png,3,True / b.png,4,False", {"label": 3, "attributes": [1]}),
        ("file,hat,age / a.png,-1,30 / b.png,1,31", {"attributes": [0], "values": [30]}),
        ("file,tags / a.png,\"['sky', 'sea']\" / b.png,['road']", {"attributes": [0, 1, 1]}),
        ("file,texture / a.png,very rough / b.png,quite smooth", {"label": 1}),
        ("file,Alt Text / a.png,A dog on a mat / b.png,Two cats", {"Alt Text": "A dog on a mat"}),
        ("file,label,stage / a.png,3,val / b.png,4,train", {"label": 3, "split": 1}),
        ("file,label,age / a.png,,3 / b.png,,4", {"values": [3]}),
        ("Unnamed: 0,id,file,age / 0,5,a.png,30", {"values": [30]}),
        (f"file,id,age / a.png,{2**53 + 1},30", {"values": [30], "id": 2**53 + 1}),
        ("file,visit / a.png,20240001", {"values": [20240000], "visit": 20240001}),
    ],
)
def test_a_name_gives_a_role(tmp_path, lines, wanted):
    assert first(labels_of(write(tmp_path, lines)).samples) == wanted


# Each has the cause, and what the first piece of advice gives.
REFUSED = [
    ("file,x1,y1,x2,y2 / a.png,10,20,40,60", "a box or two points", BOX),
    ("file,width,height,x,y / a.png,30,40,10,20", "points and sizes", BOX),
    ("file,start_x,end_x,start_y,end_y / a.png,10,40,20,60", "coordinates", BOX),
    ("file,facexmin,faceymin,facexmax,faceymax / a.png,10,20,40,60", "coordinates", BOX),
    ("file,pos_x,pos_y,width,height / a.png,10,20,30,40", "points and sizes", BOX),
    ("file,earx,eyex,nosex,eary,eyey,nosey / a.png,10,40,30,20,60,50", "coordinates", POINTS),
    ("file,p1,p2,p3,p4,p5,p6 / a.png,10,20,40,60,30,50", "coordinates", POINTS),
    ("file,nose_row,nose_col / a.png,20,70", "coordinates", {"landmarks": [[70, 20]]}),
    ("file,spot / a.png,20 120 / b.png,30 130", "several numbers", {"values": [20120]}),
    ("file,labels / a.png,sky sea / b.png,sky", "several names", {"attributes": [1, 1]}),
    ('file,labels / a.png,"1,2" / b.png,3', "several names", {"attributes": [1, 1, 0]}),
    ("file,label / a.png,0.5 7.25 3", "several numbers", {"values": [0.5, 7.25, 3]}),
    ('file,kinds / a.png,"[1, 2]" / b.png,[2]', "several lengths", {"attributes": [1, 1]}),
    ("file,label / a.png,-1 / b.png,1", "a flag", {"attributes": [0]}),
    ("file,label,category / a.png,3,7 / b.png,4,8", "each be the class", {"label": 3}),
    ("file,coarse_label,fine_label / a.png,2,17", "each be the class", {"label": 2}),
    ("file,words / a.png,A dog sits on a mat", "hardly repeat", None),
    ("file,label / a.png,labels/a.txt", "files", None),
    ("file,age,points / a.png,3,a.pts", "label files", {"values": [3]}),
    ("center,left,right,turn / a.png,m.png,m.png,.5", "masks, targets or", {"values": [0.5]}),
    ("filename,path,age / a.png,./m.png,3", "masks, targets or", {"values": [3]}),
    ("file,a,b / a.png,3,nv / b.png,4,mel / a.png,5,nv", "the class", {"label": 1, "values": [3]}),
    ("file,age,boxes / a.png,3,1 2 3 4 5 / b.png,4,1 2 3 4 5 6", "coordinates", {"values": [3]}),
    ("file,text / a.png,0120", "called a text", {"text": "0120"}),
    ('{"file": "a.png", "label": 1, "price": "2.5"}', "strings", {"label": 1, "values": [2.5]}),
    ('{"file": "a.png", "label": [{"score": 0.9}]}', "cannot read", {}),
    (f"file,hash / a.png,{2**63 + 1}", "float32", {"hash": str(2**63 + 1)}),
    ("file,age,heatmaps / a.png,3,hot", "batch key", {"values": [3]}),
]


@pytest.mark.parametrize(("lines", "cause", "wanted"), REFUSED)
def test_a_doubt_is_refused_and_each_piece_of_advice_opens_the_source(
    tmp_path, lines, cause, wanted
):
    sources.images(tmp_path, "a.png b.png")
    sources.save(tmp_path / "m.png", sources.noise(100, 80)[..., 0] % 2)
    message = refusal(sources.source_of, file := write(tmp_path, lines))
    assert f"{file}:" in message and cause in message and "DataLoader" in message
    opened = [sources.source_of(file, *words) for words in advice(message)]
    assert opened and wanted in (None, first(opened[0].samples))


def test_the_general_refusal_has_the_columns_a_row_and_a_line_to_complete(tmp_path):
    one, two = (
        refusal(labels_of, write(tmp_path, "a.png 7 8 9"), "--column", x)
        for x in ("2-3=values", "2=label")
    )
    assert "the column 4 has no role" in one and "the columns 3, 4 have no role" in two
    assert "--column 3-4=ROLE" in two and "1=a.png, 2=7, 3=8, 4=9" in two


@pytest.mark.parametrize("header", ["lr,hr", "clean,noisy", "img1,img2", "file,other"])
def test_a_second_column_of_paths_is_read_and_a_target_is_never_the_image(tmp_path, header):
    paths = labels_of(write(tmp_path, f"{header} / a.png,b.png")).samples.paths
    wanted = ["b.png", "a.png"] if header == "clean,noisy" else ["a.png", "b.png"]
    assert [listed[0] for listed in paths.values()] == wanted


def test_other_text_waits_for_fields_and_its_blanks_cost_no_sample(tmp_path):
    sources.images(tmp_path, "a.png b.png")
    file = write(tmp_path, "file,label,note / a.png,0, / b.png,1,seen")
    for words, is_optional in ([], True), (["--column", "note=text"], False):
        source = sources.source_of(file, *words)
        assert sources.lists(source.samples)["note"] == ["", "seen"]
        assert source.column_map.schema[-1].is_optional == is_optional


def test_a_date_is_text(tmp_path):
    columns = {"file": ["a.png"], "label": [1], "taken": [datetime.date(2020, 1, 2)]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert first(labels_of(tmp_path / "a.parquet").samples) == {"label": 1, "taken": "2020-01-02"}


def test_a_constant_flag_does_not_hide_a_class(tmp_path):
    rows = (f"{row}.png,{name},1" for row, name in enumerate(["Cat", "Dog", "Cat"]))
    file = sources.write(tmp_path, ["file,choice,by", *rows])
    assert "choice may hold" in refusal(labels_of, file)
