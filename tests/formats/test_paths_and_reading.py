"""Compression, encodings, and paths and URIs as they are compared and shown."""

import bz2
import gzip
import lzma
import os
from pathlib import Path

import pytest
from format_samples import written

from raybp.errors import FormatError
from raybp.files import limits
from raybp.files.folder import Folder
from raybp.files.paths import cause_of, lies_within, same_file, suffix_of, without_secrets
from raybp.files.reading import read_bytes, read_text
from raybp.files.writing import text_output


@pytest.mark.parametrize(("suffix", "codec"), [(".gz", gzip), (".xz", lzma), (".BZ2", bz2)])
def test_compressed_files(tmp_path, monkeypatch, suffix, codec):
    path = tmp_path / f"m.uai{suffix}"
    with text_output(path) as stream:
        stream.write("größe\n")
    assert codec.decompress(path.read_bytes()).decode() == read_text(path) == "größe\n"
    assert suffix_of(path) == ".uai"
    assert read_text(written(tmp_path, "unmarked", codec.compress(b"a") + codec.compress(b"b"))) == "ab"
    for damaged in (path.read_bytes()[:-5], b"plain text, long enough to have a header"):
        with pytest.raises(FormatError, match=r"not valid (gzip|xz|bzip2)"):
            read_bytes(written(tmp_path, path.name, damaged))
    monkeypatch.setattr(limits, "FREELY_UNPACKED_BYTES", 2**20)
    with pytest.raises(FormatError, match="unpacks to over 1 MiB"):
        read_bytes(written(tmp_path, path.name, codec.compress(b" " * 2**21)))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
def test_other_encodings_are_read_when_named(tmp_path, encoding):
    path = written(tmp_path, "text", "größe\r\n".encode(encoding))
    assert read_text(path, encoding) == "größe\n"
    with pytest.raises(FormatError, match=r"line 1: .*not UTF-8.*encoding=.*--encoding"):
        read_text(path)


def test_a_wrong_encoding_is_named(tmp_path):
    path = written(tmp_path, "text", "a\nö".encode())
    with pytest.raises(FormatError, match="line 2: The text is not ascii"):
        read_text(path, "ascii")
    for unknown in ("klingon", "hex", "", 8):
        with pytest.raises(FormatError, match="no text encoding"):
            read_text(path, unknown)


@pytest.mark.parametrize(
    "secret", ["Xa1Yb2", "Xa1/Yb2", "Xa1@Yb2", "Xa1?Yb2", "Xa1#Yb2", "Xa1@/?Yb2=", "1/Yb2"]
)
@pytest.mark.parametrize("options", ["", "?token=Zc3", "?token=Zc3@Wd4"])
@pytest.mark.parametrize("kind", [str, Path])
def test_no_message_shows_a_secret(secret, options, kind):
    # pyarrow refuses these URIs as it parses them, so nothing is contacted.
    scheme = "viewfs" if kind is Path else "nosuch"
    uri = kind(f"{scheme}://Ke5:{secret}@bucket:port/m.bif{options}")
    shown = [without_secrets(uri), without_secrets(os.path.abspath(uri))]
    for use in (read_text, lambda uri: text_output(uri).__enter__(), lambda uri: Folder(uri).info()):
        with pytest.raises(FormatError, match="Cannot open this location") as refusal:
            use(uri)
        shown.append(str(refusal.value))
    assert not [piece for piece in ("Ke5", "Xa1", "Yb2", "Zc3", "Wd4") if piece in str(shown)]


def test_a_uri_is_shown_by_its_place():
    uri = "s3://Ke5:Xa1%2FYb2@bucket/m.bif.xz?token=Zc3"
    assert without_secrets(uri) == without_secrets(Path(uri)) == "s3://bucket/m.bif.xz"
    assert suffix_of(uri) == ".bif"
    assert cause_of(OSError("Ke5 with Xa1/Yb2 and 'Zc3' denied."), uri) == "*** with *** and '***' denied"
    for plain in ("s3://bucket/me@work/m.bif", "what?/a:b@c.bif"):
        assert without_secrets(plain) == plain


def test_a_file_uri_is_a_local_file(tmp_path):
    path = tmp_path / "a b.txt"
    with text_output(path.as_uri()) as stream:
        stream.write("text")
    assert path.read_text() == read_text(Path(path.as_uri())) == "text"


def test_places_are_compared_through_links_and_uris(tmp_path):
    (folder := tmp_path / "store").mkdir()
    path = written(folder, "model", "")
    (tmp_path / "soft").symlink_to(folder)
    (tmp_path / "hard").hardlink_to(path)
    for other in (tmp_path / "soft/model", tmp_path / "hard", path.as_uri(), folder / "../store/model"):
        assert same_file(other, path) and lies_within(other, path)
    assert same_file(tmp_path / "soft/new", folder / "new") and not same_file(folder / "new", path)
    assert lies_within(tmp_path / "soft/new/out", folder)
    assert not lies_within(folder, path) and not lies_within(tmp_path / "store2", folder)
    assert same_file("s3://key:secret@b/m.raybp/?region=x", "s3://b/m.raybp")
    assert lies_within("s3://b/m.raybp/out", "s3://b/m.raybp") and not lies_within("s3://b/m2", "s3://b/m")
