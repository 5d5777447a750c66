import os
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from typing import ClassVar
from urllib.parse import parse_qs, quote_plus, unquote, urlsplit

import fsspec
import pytest
import s3fs
from hypothesis import given
from hypothesis import strategies as st

from faultline import filesystem, locks
from faultline.errors import StorageError
from tests.permissions import get_unprivileged_prefix
from tests.webhook import serve_http

SPECIAL_FILENAMES = ["a b.JPG", "[1] (2).Tiff", "50%25 #3.png", "*.png", "é?x=1.png", "a::b.png"]


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path)
    request.getfixturevalue("s3")
    return f"s3://plant/{tmp_path.name}"


def test_special_characters_in_names_are_not_glob_patterns(root):
    for name in SPECIAL_FILENAMES:
        filesystem.write_bytes(f"{root}/[x]/{name}", name.encode())
    filesystem.remove_file(f"{root}/[x]/*.png")
    found = {
        file.uri.rpartition("/")[2]: filesystem.read_bytes(file.uri).decode()
        for file in filesystem.walk_files(root)
    }
    assert found == {name: name for name in SPECIAL_FILENAMES if name != "*.png"}


def test_a_listing_is_complete_past_1000_keys_and_never_cached(s3):
    fs, _ = filesystem.get_filesystem("s3://plant")
    fs.pipe({f"plant/many/{n}.png": b"x" for n in range(1050)})
    assert len(list(filesystem.walk_files("s3://plant/many"))) == 1050
    fs.call_s3("put_object", Bucket="plant", Key="many/late.png", Body=b"x")
    assert len(list(filesystem.walk_files("s3://plant/many"))) == 1051


def test_a_symlink_cycle_is_not_followed(tmp_path):
    filesystem.write_bytes(f"{tmp_path}/a/x.png", b"x")
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert len(list(filesystem.walk_files(str(tmp_path)))) == 1


@given(st.text(min_size=1, max_size=200), st.text(min_size=1, max_size=200))
def test_escape_name_gives_one_distinct_path_segment(name, other):
    escaped = filesystem.escape_name(name)
    assert (
        not set(escaped) & set("/\\:'\"\0")
        and not escaped.startswith(".")
        and len(os.fsencode(escaped)) < 200
    )
    assert (escaped == filesystem.escape_name(other)) == (name == other)


def test_credentials_are_redacted_from_urls():
    text = "postgresql://me:hunter2@db/x and https://b/k?X-Amz-Signature=abc123&part=1"
    assert (
        filesystem.redact_credentials(text)
        == "postgresql://***@db/x and https://b/k?X-Amz-Signature=***&part=1"
    )


def test_a_lock_admits_one_at_a_time(root):
    inside, most = [], []

    def run_worker():
        with locks.acquire_lock(f"{root}/lock"):
            inside.append(1)
            time.sleep(0.2)
            most.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=run_worker) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1, 1, 1]


def test_a_killed_holders_lock_is_taken_over(root, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    script = (
        "import os; from faultline.locks import acquire_lock\n"
        f"with acquire_lock('{root}/lock'): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    with locks.acquire_lock(f"{root}/lock") as check:
        check()


def test_a_holder_learns_that_it_lost_its_lease(s3):
    with locks.acquire_lock("s3://plant/lost") as check:
        filesystem.write_bytes("s3://plant/lost/2", b"another run")
        with pytest.raises(StorageError, match="took over"):
            check()


def test_a_directory_that_denies_permission_is_named_and_skipped(tmp_path):
    for name in ("a/x.png", "lost+found/y.png", "z/z.png"):
        filesystem.write_bytes(f"{tmp_path}/{name}", b"x")
    (tmp_path / "lost+found").chmod(0)
    script = (
        "from faultline.filesystem import walk_files;"
        f"print(*(file.uri[-5:] for file in walk_files('{tmp_path}')))"
    )
    process = subprocess.run(
        [*get_unprivileged_prefix(), sys.executable, "-c", script], capture_output=True, text=True
    )
    assert process.stdout == "x.png z.png\n"
    assert f"{tmp_path}/lost+found: Permission denied" in process.stderr


def test_the_version_token_changes_when_size_and_mtime_do_not(tmp_path):
    filesystem.write_bytes(path := f"{tmp_path}/a.png", b"old")
    before, status = filesystem.stat_file(path), os.stat(path)
    filesystem.write_bytes(path, b"new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    (after,) = filesystem.walk_files(str(tmp_path))
    assert after[:3] == before[:3] and after.version_token != before.version_token


MODIFIED = datetime(2027, 1, 5, 6, tzinfo=UTC)


@pytest.mark.parametrize(
    "time_field",
    [{"last_modified": MODIFIED}, {"updated": "2027-01-05T06:00:00.000Z"}],
    ids=["adlfs", "gcsfs"],
)
def test_other_object_stores_give_current_times_and_versions(time_field):
    stored = {"name": "bucket/a.png", "type": "file", "size": 3, "etag": "v1"} | time_field

    class CachingFileSystem(fsspec.AbstractFileSystem):
        """Caches listings in `dircache`, as those libraries do."""

        protocol = "cloud"

        def ls(self, path, detail=True):
            self.dircache[path] = listing = self.dircache.get(path) or [dict(stored)]
            return listing

    fsspec.register_implementation("cloud", CachingFileSystem, clobber=True)
    (before,) = filesystem.walk_files("cloud://bucket")
    stored["etag"] = "v2"
    (after,) = filesystem.walk_files("cloud://bucket")
    assert before[:3] == after[:3] == ("cloud://bucket/a.png", 3, MODIFIED.timestamp())
    assert before.version_token != after.version_token


class S3Handler(BaseHTTPRequestHandler):
    """Lists and serves keys as Amazon does. SeaweedFS cannot store a key with `//`."""

    keys = ("/root.png", "a/", "a//b.png", "a//c//d e+é&.png", "a/f.png")
    requests: ClassVar = []

    def do_GET(self):
        self.requests.append(self.command)
        url = urlsplit(self.path)
        body = unquote(url.path).removeprefix("/plant/")
        if query := parse_qs(url.query, keep_blank_values=True):
            body = self.build_listing(query["prefix"][0])
        self.send_response(200)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def build_listing(self, prefix):
        children = {
            "".join(key[len(prefix) :].partition("/")[:2])
            for key in self.keys
            if key.startswith(prefix)
        }
        elements = "".join(
            f"<CommonPrefixes><Prefix>{quote_plus(prefix + name)}</Prefix></CommonPrefixes>"
            if name.endswith("/")
            else f"<Contents><Key>{quote_plus(prefix + name)}</Key><Size>1</Size>"
            "<LastModified>2027-01-05T06:00:00.000Z</LastModified><ETag>&quot;e&quot;</ETag>"
            "</Contents>"
            for name in children
        )
        return (
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<EncodingType>url</EncodingType>{elements}</ListBucketResult>"
        )

    def log_request(self, *_):
        if self.command != "GET":
            self.requests.append(self.command)


def test_keys_with_double_slashes_are_listed_and_each_is_read_with_one_get(monkeypatch):
    with serve_http(S3Handler) as url:
        for name, value in {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_DEFAULT_REGION": "us-east-1",
        }.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            files = list(filesystem.walk_files("s3://plant"))
            S3Handler.requests.clear()
            contents = {file.uri: filesystem.read_bytes(file.uri).decode() for file in files}
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
    assert contents == {f"s3://plant/{key}": key for key in S3Handler.keys if key != "a/"}
    assert {file[1:] for file in files} == {(1, MODIFIED.timestamp(), '1-"e"')}
    assert S3Handler.requests == ["GET"] * 4
