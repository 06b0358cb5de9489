"""Split GGUF files, against the checkpoint that they were written from."""

import re
import shutil

import numpy as np
import pytest

from architectures.errors import CheckpointError
from pipelines import PipelinesError
from pipelines.checkpoints.reading import read_checkpoint
from pipelines.checkpoints.source import Source
from tests.support.gguf_files import as_gguf, edited_gguf
from tests.support.gguf_splits import split_gguf


@pytest.fixture
def whole(tiny_llama, tmp_path):
    return as_gguf(tiny_llama, tmp_path / "whole.gguf")


@pytest.fixture
def parts(whole, tmp_path):
    written = split_gguf(whole, tmp_path / "parts" / "a.gguf")
    assert len(written) == 3
    return written


def source_of(model, *weights):
    return Source.parse(str(model), None, [str(each) for each in weights])


def read(model, *weights):
    return read_checkpoint(source_of(model, *weights), None)


def assert_same_weights(ours, theirs):
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, stored in theirs.tensors.items():
        np.testing.assert_array_equal(ours.tensors[name].load(), stored.load())


def assert_refused(model, culprit, problem):
    with pytest.raises(CheckpointError, match=f"{re.escape(culprit.name)}.*{problem}"):
        read(model)


@pytest.mark.parametrize("empty_first", [False, True])
def test_any_part_stands_for_all(tiny_llama, whole, tmp_path, empty_first):
    parts = split_gguf(whole, tmp_path / "parts" / "a.gguf", empty_first=empty_first)
    folder, expected, unsplit = parts[0].parent, read(tiny_llama), read(whole)
    namings = [*([part] for part in parts), [folder, parts[1].name], [folder, *reversed(parts)]]
    for naming in namings:
        checkpoint = read(*naming)
        assert_same_weights(checkpoint, expected)
        assert (checkpoint.config, checkpoint.notices) == (unsplit.config, [])
        assert source_of(*naming).identity() == source_of(parts[0]).identity()


def test_the_identity_covers_every_part(parts):
    seen = [source_of(parts[0]).identity()]
    for part in parts:
        part.write_bytes(part.read_bytes() + bytes(32))
        seen.append(source_of(parts[0]).identity())
    parts[2].unlink()
    seen.append(source_of(parts[0]).identity())
    assert len(set(map(str, seen))) == 5


def test_an_unsplit_file_keeps_the_identity_that_caches_have(whole):
    status = whole.stat()
    assert source_of(whole).identity() == [[[str(whole), status.st_size, status.st_mtime_ns, status.st_ctime_ns]]]
    assert source_of("owner/name", "a.gguf").identity("c") == ["owner/name", "c", ["a.gguf"]]


def test_a_merged_file_may_keep_the_name_of_a_part(tiny_llama, whole):
    merged = edited_gguf(whole, {"split.no": 0, "split.count": 0}).rename(whole.with_name("b-00001-of-00003.gguf"))
    assert_same_weights(read(merged), read(tiny_llama))


def test_a_missing_part_is_named(parts):
    parts[0].unlink()
    assert_refused(parts[1], parts[0], "is missing;")
    parts[2].unlink()
    assert_refused(parts[1], parts[0], "is missing, and so are 1 more")


def test_a_renamed_part_is_told_its_name(parts):
    renamed = parts[1].rename(parts[1].with_name("b.gguf"))
    assert_refused(renamed, renamed, "must end in -00002-of-00003.gguf")


@pytest.mark.parametrize("index", [0, 1, 3])
def test_a_truncated_part_is_named(whole, tmp_path, index):
    parts = split_gguf(whole, tmp_path / "a.gguf", empty_first=True)
    data = parts[index].read_bytes()
    for size in (0, 10, 24, 60, len(data) // 2, len(data) - 33):
        parts[index].write_bytes(data[:size])
        assert_refused(parts[2], parts[index], "is truncated")


def test_a_foreign_part_is_named(whole, parts, tmp_path):
    def other(tensors_each=8, **settings):
        return split_gguf(whole, tmp_path / "other" / "a.gguf", tensors_each, **settings)[1]

    for foreign, problem in [
        (lambda: whole, "is a whole GGUF file"),
        (lambda: parts[2], "is part 3 of 3"),
        (lambda: other(12), "is part 2 of 2"),
        (lambda: other(edit=lambda tensors: tensors[:-1]), "does not belong with .*its model has"),
        (lambda: other(7), "does not belong with .*both have the tensor"),
    ]:
        shutil.copyfile(foreign(), parts[1])
        assert_refused(parts[0], parts[1], problem)


def test_files_that_are_not_parts_of_one_are_refused(whole, parts):
    with pytest.raises(PipelinesError, match="one GGUF file, or its parts"):
        source_of(whole.parent, parts[0], whole)
