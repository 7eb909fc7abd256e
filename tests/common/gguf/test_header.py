import random
import struct

import gguf
import numpy as np
import pytest

from enginebay.common.errors import LoadError
from enginebay.common.gguf.header import is_gguf, read_header
from tests.gguf_files import write_gguf

METADATA = {"a.count": 7, "a.eps": 0.5, "a.on": True, "a.ids": [1, 2], "a.words": ["x", "", "é日"]}
VALUES = np.random.default_rng(0).normal(size=(3, 64))
TENSORS = {"first": (VALUES, "Q8_0"), "second": VALUES[0, :5], "third": (VALUES, "Q4_0")}


@pytest.fixture
def file(tmp_path):
    return write_gguf(tmp_path / "model.gguf", "a", METADATA, TENSORS)


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "model.gguf", "a", METADATA, TENSORS, split_max_tensors=1)
    return sorted(tmp_path.iterdir())


def test_it_reads_what_the_gguf_package_reads(file):
    header = read_header(file)
    words = header.metadata["a.words"]
    assert header.metadata | {"a.words": list(words)} == METADATA | {"general.architecture": "a"}
    assert (words[-1], words[:2], len(words)) == ("é日", ["x", ""], 3)
    assert [(name, t.type, t.offset, t.nbytes, t.shape) for name, t in header.tensors.items()] == [
        (t.name, t.tensor_type.name, t.data_offset, t.n_bytes, tuple(t.shape[::-1]))
        for t in gguf.GGUFReader(file).tensors
    ]


def test_the_first_bytes_decide_and_not_the_name(file):
    assert is_gguf(file.rename(file.with_suffix(".bin")))
    file.write_text("<html>Not found</html>")
    assert not is_gguf(file) and not is_gguf(file.parent)
    with pytest.raises(LoadError, match=r"model\.gguf is not a GGUF file"):
        read_header(file)


def test_a_replaced_file_is_read_again(file):
    assert read_header(file).architecture == "a"
    assert read_header(write_gguf(file, "b")).architecture == "b"


def test_any_part_gives_the_whole_model(parts):
    for part in parts:
        header = read_header(part)
        assert (header.path, header.metadata["a.count"]) == (parts[0], 7)
        assert [info.path for info in header.tensors.values()] == parts


@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_part_is_named(parts, lost):
    parts[lost].unlink()
    with pytest.raises(LoadError, match=f"{parts[lost].name} is missing"):
        read_header(parts[1])


def test_a_misplaced_or_renamed_part_is_named(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(LoadError, match=f"{parts[2].name} is not part 3"):
        read_header(parts[0])
    with pytest.raises(LoadError, match="is one of 3 parts"):
        read_header(parts[0].rename(parts[0].with_name("mine.gguf")))


def test_a_download_cut_anywhere_is_refused(file):
    whole, last = file.read_bytes(), read_header(file).tensors["third"]
    for size in range(4, last.offset + last.nbytes):
        file.write_bytes(whole[:size])
        with pytest.raises(LoadError, match=r"model\.gguf is cut short"):
            read_header(file)


@pytest.mark.parametrize(
    ("after", "skip", "number", "message"),
    [
        (b"GGUF", 0, 1, "version 1"),
        (b"GGUF", 4, 1 << 60, "claims .* tensors"),
        (b"a.words", 8, 1 << 40, "claims .* items"),
        (b"a.words", 16, 2**64 - 1, "header claims more"),
        (b"first", 4, 33, "cannot have 'first'"),
        (b"first", 12, 2, "'second' does not start"),
        (b"third", 12, 1 << 62, "cut short"),
    ],
)
def test_a_false_size_is_refused(file, after, skip, number, message):
    data = bytearray(file.read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skip, number)
    file.write_bytes(data)
    with pytest.raises(LoadError, match=rf"model\.gguf .*{message}"):
        read_header(file)


def test_a_mangled_header_is_refused_or_stays_within_the_file(file):
    whole, end = file.read_bytes(), read_header(file).tensors["first"].offset
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(end)] = rng.choice([0, 1, 8, 9, 0x7F, 0xFF, rng.randrange(256)])
        file.write_bytes(data)
        try:
            tensors = read_header(file).tensors.values()
        except LoadError as error:
            refused += str(file) in str(error)
        else:
            assert all(0 < info.offset <= len(data) - info.nbytes for info in tensors)
    assert 500 < refused < 1500
