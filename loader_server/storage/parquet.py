"""Read a Parquet file with its checksums compared, and without ever decoding much at once.

Its footer does not tell how far it expands, as a dictionary or a shared prefix repeats a long
value at no cost. So the footer only bounds one step of the reading, and the steps are counted.
"""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from loader_client.protocol import arrow_sizes, shortages
from loader_client.protocol.arrow_sizes import VALUE_BYTES
from loader_server.storage import archives
from loader_server.storage.objects import Blocks

_MOST_ROWS, _ROWS_TO_MEASURE, _READ_BYTES = 64, 1 << 16, 1 << 20
_LEAST_STEP, _MOST_STEP = 32 << 20, 128 << 20
# In Thrift's compact form, a dictionary page starts with its type and then its expanded size.
_DICTIONARY_PAGE = re.compile(rb"\x15\x04\x15([\x80-\xff]*[\x00-\x7f])")
_CURE = "Shorten or drop its longest values, or write it without compression and dictionaries."
_GROUP_CURE = "Shorten or drop its longest values, or write it with smaller row groups."


@contextlib.contextmanager
def opened(blocks: Blocks) -> Iterator[tuple[Iterator[pa.RecordBatch], range]]:
    """Yield the file's batches and the numbers of its rows. Arrow's errors mean damage."""
    stream = io.BufferedReader(blocks)
    try:
        file = _BoundedReader(blocks.path, blocks.seen.size, stream)
        yield file.batches(), file.rows
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise shortages.stated_by(error) or archives.DamagedArchive(blocks.path, error) from None
    finally:
        if not blocks.closed:
            stream.detach()


class _BoundedReader:
    def __init__(self, path: str, size: int, stream: IO[bytes]) -> None:
        self._path, self._size, self._stream = path, size, stream
        self._file = self._open()
        self.rows = range(self._file.metadata.num_rows)
        self._leaves = list(self._file.schema)
        self._step_bytes = min(_LEAST_STEP + _MOST_ROWS * size, _MOST_STEP)

    def _open(self, **options: object) -> Any:
        import pyarrow.parquet as pq  # It takes 17 MiB, which a build from tars can spare.

        options |= {"buffer_size": _READ_BYTES, "pre_buffer": False}
        return pq.ParquetFile(self._stream, page_checksum_verification=True, **options)

    def batches(self) -> Iterator[Any]:
        """Yield the rows, or refuse a file that expands too far before they are put to work.

        Measuring decodes the file once more, so it waits for rows so large that a file full of
        them would be past the limit. Each file that is past it has some, and few others have.
        """
        most, is_measured = archives.most_bytes(self._size), False
        for batch in self._decoded(_MOST_ROWS):
            if not is_measured and arrow_sizes.of_rows(batch).mean() * len(self.rows) > most:
                sizes = (arrow_sizes.of_rows(x).sum() for x in self._decoded(_ROWS_TO_MEASURE))
                for expanded in itertools.accumulate(sizes):
                    archives.check_expansion(self._path, self._size, expanded, cure=_CURE)
                is_measured = True
            yield batch

    def _decoded(self, most_rows: int) -> Iterator[Any]:
        file = self._open(metadata=self._file.metadata)  # An open file has only one batch size.
        for number in range(file.num_row_groups):
            rows = min(max(self._step_bytes // self._row_bytes(number), 1), most_rows)
            yield from file.iter_batches(rows, [number], use_threads=False)

    def _row_bytes(self, number: int) -> int:
        """Return how much a row of this group can take, or refuse the group.

        A page or a list is decoded whole, and may be as large as its group.
        """
        # `column` aborts the process on a damaged footer, for which reading no rows raises.
        next(self._file.reader.iter_batches(0, [number], use_threads=False), None)
        group = self._file.metadata.row_group(number)
        chunks = [(group.column(index), leaf) for index, leaf in enumerate(self._leaves)]
        size, rows = sum(chunk.total_compressed_size for chunk, _ in chunks), group.num_rows
        where, held = f"{self._path}, in row group {number + 1},", 0
        for chunk, leaf in chunks:
            listed = chunk.num_values if leaf.max_repetition_level else 0
            held += max(chunk.total_uncompressed_size, listed * (VALUE_BYTES + leaf.length))
        archives.check_expansion(where, size, held, archives.MEMBER_BYTES, _GROUP_CURE)
        repeated = 0
        for index, (chunk, leaf) in enumerate(chunks):
            longest = max(self._longest_repeat(chunk), leaf.length)
            longest *= max(chunk.num_values - rows + 1, 1)
            may_be_long = leaf.max_repetition_level and longest * _MOST_ROWS > self._step_bytes
            if may_be_long and _has_dictionary(chunk):
                longest = self._longest_list(number, index)
                archives.check_expansion(where, size, longest, archives.MEMBER_BYTES, _CURE)
            repeated += longest
        return int(1 + repeated + held // max(rows, 1))

    def _longest_repeat(self, chunk: Any) -> int:
        """Return a bound on the length of a value that a column chunk can repeat at no cost."""
        whole: int = chunk.total_uncompressed_size
        if not _has_dictionary(chunk):
            return whole if "DELTA_BYTE_ARRAY" in chunk.encodings else 0
        if whole * _MOST_ROWS < self._step_bytes:
            return whole
        self._stream.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        if not (found := _DICTIONARY_PAGE.match(self._stream.read(8))):
            return whole
        return sum((byte & 127) << 7 * index for index, byte in enumerate(found[1])) // 2

    def _longest_list(self, group: int, leaf: int) -> int:
        """Measure a column of lists while their items are still numbers in its dictionary."""
        file = self._open(metadata=self._file.metadata, read_dictionary=[leaf])
        batches = file.reader.iter_batches(_ROWS_TO_MEASURE, [group], [leaf], use_threads=False)
        return max((int(arrow_sizes.of_rows(batch).max()) for batch in batches), default=0)


def _has_dictionary(chunk: Any) -> bool:
    """Return whether its values are texts or bytes that can be read as numbers in a dictionary."""
    names = " ".join(chunk.encodings)
    return chunk.physical_type == "BYTE_ARRAY" and "DICTIONARY" in names and "DELTA" not in names
