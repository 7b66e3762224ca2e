"""Read class folders, folders of splits with or without classes, and images alone."""

import re

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.column_names import listed
from loader_server.sources.foreign_stores import refuse_lmdb
from loader_server.sources.reading import beside, folder_names
from loader_server.sources.reading.annotated import image_rows
from loader_server.sources.reading.folder import Folder, NoImages, entries, is_image
from loader_server.sources.reading.folder_names import Place, kind_of, next_name, split_named
from loader_server.sources.reading.rows import Request, Rows
from loader_server.sources.reading.unread import refuse_unread
from loader_server.storage import archives

# img2dataset writes these beside each of its numbered folders.
_SHARD_NOTES = re.compile(r"(\d+)(?:\.parquet|_stats\.json)")


def claims(request: Request, source: Folder) -> bool:
    return True


def read(request: Request, source: Folder) -> Rows:
    rows, paths = _arranged(request, source)
    files = [f"{source.path}/{path}" for path in paths]
    waiver = rows.format
    rows, labels = beside.read(request, rows, files)
    if not request.format:
        used = {*paths, *(label[len(source.path) + 1 :] for label in labels)}
        unread = [x for x in source.files if x not in used and not _SHARD_NOTES.fullmatch(x)]
        is_beside_read = labels and not any(map(is_image, unread))
        refuse_unread(request, unread, "sibling" if is_beside_read else waiver)
    return rows


def _arranged(request: Request, source: Folder) -> tuple[Rows, list[str]]:
    """Return the rows with what their folders say, and their paths."""
    wanted, is_flat = request.format, request.format in ("images", "sibling")
    if is_flat and (loose := list(filter(is_image, entries(source.path, request.watch)[1]))):
        return image_rows(source.path, "images", loose), loose
    images = {
        x: found
        for x, names in source.listing.items()
        if x and (found := list(filter(is_image, names)))
    }
    if not source.images or (wanted == "folder" and not images):
        raise _no_images(source)
    shards = {f"{x[1]}/" for x in map(_SHARD_NOTES.fullmatch, source.listing[""]) if x}
    if wanted == "images" or (wanted in (None, "sibling") and images.keys() <= shards):
        return image_rows(source.path, "images", source.images), source.images
    if wanted == "folder":
        places = {folder: Place(None, next_name(folder, ""), "") for folder in images}
    else:
        places = folder_names.places_of(images, is_told=wanted == "splits")
    starts = {place.start for place in places.values()}
    if wanted == "splits" and not any(starts):
        raise LoaderError(
            f"{printable(source.path)}: --format splits needs every folder with images to be "
            "called train, val or test. Rename or move the others, or give one as the source."
        )
    if not wanted and not any(starts):
        _check_classes(source, list(images))
    # Where there are classes, an image that lies in none is no row.
    labelled = {folder: names for folder, names in images.items() if places[folder].label}
    kept = labelled or images
    paths = [folder + name for folder, names in kept.items() for name in names]
    splits, labels, _ = zip(*(places[x] for x, names in kept.items() for _ in names), strict=True)
    rows = image_rows(source.path, "splits" if any(starts) else "folder", paths)
    if labelled:
        classes = {next_name(x, y) for y in starts for x in source.listing if x.startswith(y)}
        rows = folder_names.with_classes(rows, labels, classes - {""})
    return folder_names.with_splits(rows, splits), paths


def _check_classes(source: Folder, folders: list[str]) -> None:
    """Refuse top folders that are named like splits, or that all hold the same folders."""
    inner: dict[str, set[str]] = {}
    for folder in folders:
        top = next_name(folder, "")
        inner.setdefault(top, set()).add(next_name(folder, f"{top}/"))
    named = {(kind_of(top), split_named(top)) for top in inner if split_named(top)}
    shared = sorted(set.intersection(*inner.values()) - {""})
    if len({kind for kind, _ in named}) < len(named):
        cause = "some are named like splits"
    elif len(shared) > 1 and not all(map(str.isdigit, shared)):
        cause = f"each has the folders {listed(shared[:3])}"
    else:
        return
    raise LoaderError(
        f"{printable(source.path)}: its folders, such as {listed(list(inner)[:4])}, may be no "
        f"classes, as {cause}. Give one of them as the source, or pass --format folder."
    )


def _no_images(source: Folder) -> NoImages:
    for folder in list(source.listing)[:100]:
        refuse_lmdb(f"{source.path}/{folder}".rstrip("/"))
    names = source.listing[""]
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= set(names):
        advice = "Open it with datasets.load_from_disk, and give that Dataset as the source."
    elif any(name.lower().endswith(archives.ENDINGS) for name in names):
        advice = "Give an archive itself. One that lies in another must be unpacked from it."
    else:
        advice = "Give a folder of class folders, a folder of images, or a list."
    lacking = "class folders with images" if source.images else "images"
    return NoImages(f"{printable(source.path)} holds no {lacking}. {advice}")
