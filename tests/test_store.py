import hashlib

import pytest

from app.integrity import DamagedFileError
from app.store import Store, list_stored_files


def put(store, content):
    with store.staging() as staging:
        file = staging.new_file()
        file.append(content)
        store.keep([file])
    return file.digest


def test_a_file_is_named_by_its_content(tmp_path):
    store = Store(tmp_path)
    put(store, b"abc")
    assert store.path(hashlib.sha256(b"abc").hexdigest()).read_bytes() == b"abc"


def test_delete_spares_held_files(tmp_path):
    store = Store(tmp_path)
    held, unheld = put(store, b"a"), put(store, b"b")
    with store.holding([held]):
        assert store.delete({held, unheld}) == {held}
    assert list_stored_files(tmp_path) == {held}


def test_a_new_file_is_pending_across_restarts_until_it_is_confirmed(tmp_path):
    store = Store(tmp_path)
    confirmed, unconfirmed = put(store, b"a"), put(store, b"b")
    store.confirm({confirmed})
    (tmp_path / "incoming/partial-upload").write_bytes(b"c")
    assert Store(tmp_path).get_pending_files() == {unconfirmed}
    assert not (tmp_path / "incoming/partial-upload").exists()


def test_storing_an_existing_file_repairs_it_and_does_not_make_it_pending(tmp_path):
    store = Store(tmp_path)
    digest = put(store, b"abc")
    store.confirm({digest})
    store.path(digest).write_bytes(b"abd")
    with pytest.raises(DamagedFileError, match=digest):
        store.read(digest, "three letters")
    put(store, b"abc")
    assert store.read(digest, "three letters") == b"abc"
    assert store.get_pending_files() == set()
