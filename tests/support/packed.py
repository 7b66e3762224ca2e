"""Photos in shards and archives, written by the libraries that people write them with."""

import io
import tarfile
import zipfile

from PIL import Image

from tests.support import data

CLASSES = ["ant", "bee", "cat", "dog", "eel"]


def encoded(pixels, kind="JPEG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def photo(at):
    return encoded(data.picture(at, 40 + at % 9 * 5, 30 + at % 4 * 13))


def samples(count, start=0):
    """As `webdataset` takes them."""
    numbers = range(start, start + count)
    return [{"__key__": f"{at:05}", "jpg": photo(at), "cls": at % 5} for at in numbers]


def shard(file, own):
    import webdataset

    file.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(file)) as writer:
        for sample in own:
            writer.write(sample)
    return file


def shards(folder, count, each, ending="tar"):
    """The glob that names them."""
    for at in range(count):
        shard(folder / f"part-{at:03}.{ending}", samples(each, at * each))
    return folder / f"part-*.{ending}"


def dataset(count, start=0, **columns):
    import datasets

    numbers = range(start, start + count)
    images = [{"bytes": photo(at), "path": f"{at:05}.jpg"} for at in numbers]
    plain = datasets.Dataset.from_dict(
        {"image": images, "label": [at % 5 for at in numbers]} | columns
    )
    typed = plain.cast_column("label", datasets.ClassLabel(names=CLASSES))
    return typed.cast_column("image", datasets.Image())


def parquet(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    rows.to_parquet(str(file), batch_size=4)
    return file


def files(folder, count):
    """The same photos and classes, as a list."""
    folder.mkdir(parents=True, exist_ok=True)
    for at in range(count):
        (folder / f"{at:05}.jpg").write_bytes(photo(at))
    return data.listing(folder, [f"{at:05}.jpg {at % 5}" for at in range(count)])


def archive(file, members):
    """`members` are names with their bytes."""
    members = members.items() if isinstance(members, dict) else members
    if file.suffix == ".zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
            for name, content in members:
                packed.writestr(name, content)
        return file
    with tarfile.open(file, "w" if file.suffix == ".tar" else "w:gz") as packed:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))
    return file


def contents(folder, top=""):
    found = sorted((file for file in folder.rglob("*") if file.is_file()), reverse=True)
    return {f"{top}{file.relative_to(folder)}": file.read_bytes() for file in found}
