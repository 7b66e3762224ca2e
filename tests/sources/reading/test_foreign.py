"""Other tools' files are refused with the name of their format."""

import datasets
import pytest

from tests.support.sources import advice, images, labels_of, refusal, source_of, write


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('a.jpg\t[{"transcription": "OPEN", "points": [[1, 2], [3, 4]]}]', "PaddleOCR"),
        ("\ufeff37,17,46,17,46,30,37,30,Town Hall\n49,15,51,15,51,31,49,31,###", "ICDAR"),
        ("a.jpg 5,10,50,60,0", "keras-yolo3"),
        ("ImageId,EncodedPixels\na.jpg,1 3 10 5\na.jpg,4 3 20 5 90 7", "run-length"),
        ("1,1,9,4,9,10,1,1,1\n2,1,9,4,9,10,1,1,0.8", "MOTChallenge"),
        ("a\n1\n12.5 8.5 1.2 26.9 16.1  1\n" * 3, "FDDB"),
        ('{"ID": "a.jpg", "gtboxes": [{"tag": "person", "fbox": [1, 2, 3, 4]}]}', "CrowdHuman"),
        ('{"lanes": [[-2, 5, 6]], "h_samples": [10, 20, 30], "raw_file": "a.jpg"}', "TuSimple"),
        ('{"source-ref": "a.jpg", "job": {"annotations": [{"left": 1}]}}', "SageMaker"),
        ('{"data_row": {"key": "a.jpg"}, "labels": [{"objects": [{"top": 1}]}]}', "Labelbox"),
        ('{"images": [{"sentids": [0]}, {"sentids": [1]}]}', "Karpathy"),
        ('[{"data": {"image": "a.jpg"}, "annotations": [{"result": [{}]}]}]', "Label Studio"),
        ('{"categories": {"label": {}}, "items": [{"id": "a"}]}', "Datumaro"),
        ('{"imagePath": "a.jpg", "shapes": [{"points": [[1, 2]]}]}\n' * 2, "LabelMe"),
    ],
)
def test_a_label_file_is_named_as_a_list_and_in_a_folder(tmp_path, text, name):
    images(tmp_path, "images/a.jpg")
    file = write(tmp_path, [text], "truth.txt")
    assert name in refusal(source_of, file) and name in refusal(source_of, tmp_path)


def test_the_advised_flag_makes_no_class_of_the_images_folder(tmp_path):
    images(tmp_path, "images/a.jpg")
    write(tmp_path, ["2 2 20 2 20 9 2 9 plane 0"], "labelTxt/a.txt")
    assert not source_of(tmp_path, *advice(refusal(source_of, tmp_path))[0]).samples.columns


def test_flags_still_read_a_list_that_only_looks_foreign(tmp_path):
    file = write(tmp_path, ["file,label,rle", "a.jpg,1,1 3 10 5", "b.jpg,0,4 3"])
    assert labels_of(file, *advice(refusal(labels_of, file))[-1]).samples.is_usable.all()


@pytest.mark.parametrize(
    ("file", "name"),
    [("a.tfrecord-00000-of-00002", "TFRecord"), ("a.rec", "RecordIO"), ("a.beton", "FFCV")],
)
def test_a_container_is_named_alone_and_in_a_folder(tmp_path, file, name):
    (tmp_path / file).write_bytes(bytes(range(256)))
    assert name in refusal(source_of, tmp_path / file) and name in refusal(source_of, tmp_path)


def test_a_saved_dataset_is_named_with_the_way_to_load_it(tmp_path):
    saved = datasets.Dataset.from_dict({"label": [1]})
    datasets.DatasetDict(train=saved).save_to_disk(tmp_path)
    assert "load_from_disk" in refusal(source_of, tmp_path)
