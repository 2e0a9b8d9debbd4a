"""`polytrain data download`, against a server on this machine."""

import hashlib
import io
import random
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

CONTENT = random.Random(0).randbytes(50_000)


def archive(*extra):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as tar:
        (member := tarfile.TarInfo("VOCdevkit/VOC2012/a.bin")).size = len(CONTENT)
        tar.addfile(member, io.BytesIO(CONTENT))
        for added in extra:
            tar.addfile(added)
    return stream.getvalue()


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.takes_ranges else 0
        server.starts.append(start)
        if (sent := server.plan.pop(0) if server.plan else None) == "gone":
            return self.send_error(404)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(server.content) - start))
        self.end_headers()
        self.wfile.write(server.content[start:][:sent])

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(cli, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), Mirror)
    vars(server).update(content=archive(), starts=[], plan=[], takes_ranges=True)

    def download(status=0, md5=None):
        options = [
            "--url",
            f"http://127.0.0.1:{server.server_port}/a",
            "--md5",
            md5 or hashlib.md5(server.content).hexdigest(),
        ]
        return cli("data", "download", "voc2012", "data", *options, status=status)

    server.download = download
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown(), server.server_close()


@pytest.mark.parametrize(("takes_ranges", "starts"), [(True, [0, 1000, 1000, 3000]), (False, [0, 0, 0, 0])])
def test_broken_download_goes_on_where_it_stopped(mirror, tmp_path, takes_ranges, starts):
    mirror.plan, mirror.takes_ranges = [1000, "gone", 2000], takes_ranges
    assert "Run this again" in mirror.download(status=2).err
    mirror.download(), mirror.download()
    assert mirror.starts == starts and (tmp_path / "data/VOCdevkit/VOC2012/a.bin").read_bytes() == CONTENT
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["VOCdevkit"]


def test_wrong_checksum_leaves_nothing(mirror, tmp_path):
    assert "MD5" in mirror.download(status=2, md5="0" * 32).err
    assert list((tmp_path / "data").iterdir()) == []


@pytest.mark.parametrize("link", [None, "../../../.."])
def test_member_that_points_outside_is_refused(mirror, tmp_path, link):
    member = tarfile.TarInfo("VOCdevkit/VOC2012/link" if link else "../../outside")
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    mirror.content = archive(member)
    assert "was not unpacked" in mirror.download(status=2).err
    assert [path.name for path in tmp_path.rglob("*")] == ["data", ".VOC2012.polytrain-download"]
