"""Refuse the files that no reader reads, and name their format if it is another tool's."""

import os
import re
from collections.abc import Iterable

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading.rows import UNUSUAL, Request
from loader_server.storage.texts import read_bytes
from loader_server.storage.watch import is_aside, is_image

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
    "keras-yolo3's list of boxes": r"\.\w+( \d[\d.]*(,\d[\d.]*){4}){2,}\s*$",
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
# These hold the images too, and are known by their endings.
_CONTAINERS = {
    "a TFRecord file": "tfrecords?(-.*)?",
    "MXNet's RecordIO": "rec",
    "FFCV's format": "beton|ffcv",
    "MosaicML's format": "mds",
    "an HDF5 file": "h5|hdf5",
    "an archive of NumPy": "npz",
    "a MATLAB file": "mat",
    "saved by Hugging Face (give ZmqDataset what datasets.load_from_disk returns)": "arrow",
}
ADVICE = f"Export the labels as COCO, YOLO or VOC, or as CSV with one box a row. {UNUSUAL}"


def name_of(path: str, signs: dict[str, str] = _TOOLS | _LOOKALIKES) -> str | None:
    """Return the name of a label file's format if it is another tool's."""
    text = read_bytes(path, 1 << 16).decode(errors="replace")
    return next((name for name, sign in signs.items() if re.search(sign, text, re.MULTILINE)), None)


def refuse(path: str) -> None:
    """Refuse a label file that is surely another tool's, although it could be read as a list."""
    if name := name_of(path, _TOOLS):
        raise LoaderError(f"{printable(path)} is {name}, which we don't read. {ADVICE}")


def container_among(paths: Iterable[str]) -> str:
    """Return the refusal for the first of these files that packs samples in another tool's way."""
    for path in paths:
        for name, ending in _CONTAINERS.items():
            if re.search(rf"\.({ending})$", path, re.IGNORECASE):
                return f"{printable(path)} is {name}, which we don't read. {UNUSUAL}"
    return ""


def explained(error: LoaderError, files: list[str]) -> LoaderError:
    """Return the error, or one that names the format of any of these files that is foreign."""
    if refusal := container_among(files):
        return LoaderError(refusal)
    for path in files:
        if (name := name_of(path)) and name not in str(error):
            looks = f"{printable(path)} looks like {name}, which we don't read."
            return LoaderError(f"{looks} {ADVICE} As a plain list: {error}")
    return error


def refuse_unread(request: Request, paths: Iterable[str], format_name: str) -> None:
    """Refuse any of these files that may hold an image or labels, unless a format is named.

    The paths are whole, or start at the request's folder. The advice is to name `format_name`.
    """
    unread = []
    for path in () if request.format else paths:
        if is_image(name := os.path.basename(path)) or not (is_aside(name) or name[:1] == "."):
            unread.append(path if "://" in path else os.path.join(request.path, path))
    if not unread:
        return
    file = min(unread, key=lambda path: (is_image(path), not path.endswith(".csv"), path))
    waiver = f"Pass --format {format_name} to leave out such files ({len(unread)} in all)"
    if format_name == "folder":
        waiver += ", and take the folders' names for classes"
    if is_image(file):
        cause, advice = "is in no sample", f"{waiver}. For loose images, pass --format images."
    elif tool := name_of(file):
        cause, advice = f"is {tool}", f"Export the labels as COCO, YOLO or VOC. {waiver}."
    else:
        cause = "may hold labels or an image"
        advice = f"If it lists the images, give it as the source. {waiver}."
    raise LoaderError(f"{printable(file)} {cause}, and is not read. {advice} {UNUSUAL}")
