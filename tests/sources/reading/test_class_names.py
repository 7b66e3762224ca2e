"""`--classes` takes a folder, a data.yaml, a file of names, or a list."""

import pytest

from loader_client import LoaderError
from loader_server.sources.opening import class_names
from loader_server.storage.watch import Watch
from tests.sources.reading.test_folder_layouts import lay_out


def names_in(folder, name, content):
    return list(class_names(str(lay_out(folder, contents={name: content}) / name), Watch()))


def test_each_kind_of_file_gives_the_names_in_their_order(tmp_path):
    assert names_in(tmp_path, "a.txt", '# pets\nyak,\n\n"sea lion"\n') == ["yak", "sea lion"]
    assert names_in(tmp_path, "a.yaml", "names: {0: yak, 2: cat}") == ["yak", "1", "cat"]
    assert names_in(tmp_path, "a.csv", "file,label\na.jpg,cat\n") == ["cat"]
    assert class_names(str(lay_out(tmp_path, "2/a.png 10/a.png")), Watch()) == ("10", "2")


def test_a_repeated_name_is_refused(tmp_path):
    with pytest.raises(LoaderError, match=":3: .* twice"):
        names_in(tmp_path, "a.txt", "a\nb\na")
