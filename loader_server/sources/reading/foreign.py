"""Know the files of other tools, so that they are refused by name."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import scheme_of
from loader_server.sources.reading.document import UNUSUAL
from loader_server.storage import tree
from loader_server.storage.texts import read_bytes

_OPENING_BYTES = 1 << 16
_NUMBER = r"-?\d[\d.e+-]*"
# Each pattern is searched for in the start of a file, whose lines it may match whole.
_TOOLS = {
    "LabelMe's JSON": r'"shapes"\s*:\s*\[|"imagePath"\s*:',
    "LabelMe's XML": r"<polygon>\s*<(pt|username)>",
    "VIA's JSON": r'"_via_\w+"\s*:|"shape_attributes"\s*:',
    "VIA's CSV": r"\bregion_shape_attributes\b",
    "Label Studio's export": r'"(from_name|rectanglelabels)"+\s*:',
    "CreateML's JSON": r'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"',
    "Supervisely's JSON": r'"classTitle"\s*:',
    "Cityscapes' JSON": r'"imgHeight"\s*:',
    "BDD100K's JSON": r'"box2d"\s*:',
    "KITTI's format": rf"^[A-Za-z_]+ {_NUMBER} -?\d( {_NUMBER}){{12,13}}\s*$",
    "VisDrone's format": r"^(\d+,){4}[01],\d+,-?\d,-?\d,?\s*$",
    "DOTA's format": rf"^({_NUMBER} ){{8}}[A-Za-z][\w-]* [012]\s*$",
    "keras-yolo3's list": r"\.\w+( \d[\d.]*(,\d[\d.]*){4}){2,}\s*$",
}
# A list that we do read may look like these, so they only explain a refusal.
_LOOKALIKES = {
    "PaddleOCR's list": r'\t\[\s*\{.*"transcription"',
    "ICDAR's format": r'^\W?((-?\d+, ?){8}[^\d\s.-]|(-?\d++[, ]++){4}")',
    "keras-yolo3's list": r"\.\w+ \d[\d.]*(,\d[\d.]*){4}\s*$",
    "Kaggle's run-length masks": r"\A.*[,;_](?i:EncodedPixels|rle)(\b|_)",
    "MOTChallenge's format": rf"\A\d+,-?\d+(,{_NUMBER}){{7,8}}\s*$",
    "FDDB's list": rf"^\d+\s*\n({_NUMBER} +){{5}}1\s*$",
    "Label Studio's JSON": r'"annotations"\s*:\s*\[\s*\{\s*"result"',
    "Karpathy's captions": r'"sentids"\s*:',
    "CrowdHuman's ODGT": r'"gtboxes"\s*:',
    "TuSimple's JSON": r'"h_samples"\s*:',
    "SageMaker's manifest": r'"source-ref"\s*:',
    "Labelbox's export": r'"data_row"\s*:',
    "Datumaro's JSON": r'"dm_format_version"\s*:|"categories"\s*:\s*\{\s*"label"',
}
# These are known by their endings, and hold the images too.
_CONTAINERS = {
    "tfrecords?(-.*)?": "a TFRecord file",
    "rec": "MXNet's RecordIO",
    "beton|ffcv": "FFCV's format",
    "mds": "MosaicML's format",
    "h5|hdf5": "an HDF5 file",
    "npz": "an archive of NumPy",
    "mat": "a MATLAB file",
    "arrow": "the Arrow of Hugging Face's save_to_disk",
}
ADVICE = f"Export the labels as COCO, YOLO or VOC, or as CSV with one box a row. {UNUSUAL}"


class Foreign(LoaderError):
    """A file is in another tool's format."""


def name_of(path: str, among: Iterable[dict[str, str]] = (_TOOLS, _LOOKALIKES)) -> str | None:
    """Return the name of this file's format if it is another tool's, such as `LabelMe's JSON`."""
    text = read_bytes(path, _OPENING_BYTES).decode(errors="replace")
    signs = (pair for table in among for pair in table.items())
    return next((name for name, sign in signs if re.search(sign, text, re.MULTILINE)), None)


def refuse(path: str) -> None:
    if name := name_of(path, [_TOOLS]):
        raise Foreign(f"{printable(path)} is {name}, which we don't read. {ADVICE}")


def container_among(paths: Iterable[str]) -> str:
    """Return the refusal of the first of these files that packs samples in another tool's way."""
    for path in paths:
        for ending, name in _CONTAINERS.items():
            if re.search(rf"\.({ending})$", path, re.IGNORECASE):
                is_dataset = ending == "arrow"
                advice = (
                    "Give ZmqDataset what datasets.load_from_disk returns."
                    if is_dataset
                    else UNUSUAL
                )
                return f"{printable(path)} is {name}, which we don't read. {advice}"
    return ""


@contextlib.contextmanager
def naming(lists: Iterable[str]) -> Iterator[None]:
    """Let a refusal name the format of any of these lists that is another tool's."""
    try:
        yield
    except Foreign:
        raise
    except LoaderError as error:
        # A server that has just failed is not asked again.
        files = [path for path in lists if not scheme_of(path) and tree.is_file(path)]
        if refusal := container_among(files):
            raise Foreign(refusal) from None
        for path in files:
            if name := name_of(path):
                looks = f"{printable(path)} looks like {name}, which we don't read."
                raise Foreign(f"{looks} {ADVICE} As a plain list: {error}") from None
        raise
