"""The words for train, val and test, in a cell or in the name of a file or a folder."""

import functools
import re
from collections.abc import Iterable

from loader_server.sources.column_names import tokens

# This finds a split within a longer name. It leaves out `dev`, a usual name of working folders.
SPLIT_WORD = re.compile(r"train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?")
_SPLITS = {
    word: index
    for index, words in enumerate(("train training", "val valid validation dev", "test testing"))
    for word in (str(index), *words.split())
}


def split_of(word: str) -> int | None:
    """Return the index in `SPLITS` that a word stands for."""
    return _SPLITS.get(word.lower())


def is_split(word: str) -> bool:
    """Return whether it names a split in letters. A 0, 1 or 2 may be anything."""
    return split_of(word) is not None and not word.isdigit()


def are_splits(words: Iterable[str]) -> bool:
    return all(map(is_split, words))


@functools.lru_cache(1 << 12)
def split_in(name: str) -> int | None:
    """Return the one split that a name such as `seg_train` or `val2017` speaks of."""
    found = {split_of(token) for token in tokens(name) if is_split(token)}
    is_denied = not {"no", "non", "not"}.isdisjoint(tokens(name))
    return found.pop() if len(found) == 1 and not is_denied else None


@functools.lru_cache(1 << 12)
def folder_split(name: str) -> int | None:
    """Return the split of a folder. To Hugging Face, one called `eval` holds the test set."""
    parted = re.sub(r"(?i)^(train|val|test)set$", r"\1", name)
    return split_in(re.sub(r"(?<![a-z])eval(uation)?(?![a-z])", "test", parted))
