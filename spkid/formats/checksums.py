"""Checksums of every page of an HDF5 file, stored after the end-of-file address in its superblock.

HDF5's Fletcher-32 filter covers neither strings nor attributes, and accepts a chunk of zeros as valid.
"""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spkid.formats.digests import CHECKSUM_BYTES, compute_checksum

PAGE_BYTES = 1 << 16
SUPERBLOCK_PREFIX = b"\x89HDF\r\n\x1a\n\0"
"""The HDF5 signature and superblock version 0, which is the version that `create_hdf5_file` writes."""
END_ADDRESS_FIELD = slice(40, 48)
"""The bytes of such a superblock that hold the end-of-file address."""


def _count_pages(byte_count: int) -> int:
    return -(-byte_count // PAGE_BYTES)


def append_checksums(file: io.BufferedRandom, known_checksums: Mapping[int, bytes] | None = None) -> None:
    """Append the checksum of each page to a `file` that HDF5 has closed.

    Only the pages whose index is not in `known_checksums` are read.
    """
    known_checksums = known_checksums or {}
    file.seek(0)
    superblock = file.read(END_ADDRESS_FIELD.stop)
    data_bytes = file.truncate(int.from_bytes(superblock[END_ADDRESS_FIELD], "little"))
    checksums = []
    for page in range(_count_pages(data_bytes)):
        if page in known_checksums and (page + 1) * PAGE_BYTES <= data_bytes:
            checksums.append(known_checksums[page])
        else:
            checksums.append(compute_checksum(os.pread(file.fileno(), PAGE_BYTES, page * PAGE_BYTES)))
    file.seek(data_bytes)
    file.write(b"".join(checksums))


class ChecksummingWriter(io.BufferedRandom):
    """An existing empty file that hashes each page that is written from its start to its end, in order.

    That leaves out the pages that HDF5 updates in place, which hold its metadata.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "r+"))
        self.page_checksums: dict[int, bytes] = {}
        self._page_prefixes: dict[int, bytes] = {}
        """The start of each page that a write has ended in."""

    def write(self, buffer: Any) -> int:
        """Write `buffer` at the current offset, and return its byte count."""
        page, page_offset = divmod(self.tell(), PAGE_BYTES)
        content = memoryview(buffer).cast("B")
        while content:
            self._hash_page_part(page, page_offset, content[: PAGE_BYTES - page_offset])
            content = content[PAGE_BYTES - page_offset :]
            page += 1
            page_offset = 0
        return super().write(buffer)

    def _hash_page_part(self, page: int, page_offset: int, part: memoryview) -> None:
        self.page_checksums.pop(page, None)
        prefix = self._page_prefixes.pop(page, b"")
        if page_offset not in (0, len(prefix)):
            return
        content = prefix + part if page_offset else part
        if len(content) == PAGE_BYTES:
            self.page_checksums[page] = compute_checksum(content)
        else:
            self._page_prefixes[page] = bytes(content)


class PageChecksums:
    """Verifies each page of the HDF5 file `descriptor` when it is first read, from any descriptor of it.

    A file that another program wrote has no checksums, and is read without verification.
    """

    def __init__(self, descriptor: int) -> None:
        superblock = os.pread(descriptor, END_ADDRESS_FIELD.stop, 0)
        file_bytes = os.fstat(descriptor).st_size
        self._data_bytes = file_bytes
        if superblock.startswith(SUPERBLOCK_PREFIX):
            self._data_bytes = int.from_bytes(superblock[END_ADDRESS_FIELD], "little")
        page_count = 0 if self._data_bytes == file_bytes else _count_pages(self._data_bytes)
        expected_bytes = self._data_bytes + CHECKSUM_BYTES * page_count
        if file_bytes != expected_bytes:
            raise OSError(f"expected {expected_bytes:,} bytes, got {file_bytes:,}")
        self._is_unverified = bytearray([True]) * page_count
        self._stored_checksums = os.pread(descriptor, CHECKSUM_BYTES * page_count, self._data_bytes)

    def read_into(self, descriptor: int, target: memoryview, offset: int) -> int:
        """Fill `target` from the byte `offset`, and return the byte count. Damage raises OSError."""
        byte_count = 0
        # One system call reads at most 2 GB.
        while byte_count < len(target) and (
            read_count := os.preadv(descriptor, [target[byte_count:]], offset + byte_count)
        ):
            byte_count += read_count
        first_page = offset // PAGE_BYTES
        end_page = min(_count_pages(offset + byte_count), len(self._is_unverified))
        if any(self._is_unverified[first_page:end_page]):
            self._verify_pages(descriptor, range(first_page, end_page), target[:byte_count], offset)
        return byte_count

    def _verify_pages(self, descriptor: int, pages: range, content: memoryview, offset: int) -> None:
        """Verify `pages`, reading again only those that are not wholly in `content`, read at `offset`."""
        for page in pages:
            if not self._is_unverified[page]:
                continue
            start = page * PAGE_BYTES
            end = min(start + PAGE_BYTES, self._data_bytes)
            if offset <= start and end <= offset + len(content):
                checksum = compute_checksum(content[start - offset : end - offset])
            else:
                checksum = compute_checksum(os.pread(descriptor, end - start, start))
            if not self._stored_checksums.startswith(checksum, CHECKSUM_BYTES * page):
                raise OSError("it does not match its checksums")
            self._is_unverified[page] = False


class ChecksummedFile(io.FileIO):
    """An HDF5 file whose reads are verified by its `checksums`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.checksums = PageChecksums(self.fileno())
        except BaseException:
            self.close()
            raise

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` from the current offset, verify the pages read, and return the byte count."""
        offset = self.tell()
        byte_count = self.checksums.read_into(self.fileno(), memoryview(buffer), offset)
        self.seek(offset + byte_count)
        return byte_count
