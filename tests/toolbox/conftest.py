import gzip
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import ROOT, write


@pytest.fixture(scope="session")
def formats(tmp_path_factory):
    """The archives in tests/formats/, unpacked, to be read and never changed."""
    folder = tmp_path_factory.mktemp("formats")
    for path in (ROOT / "tests" / "formats").glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
            archive.extractall(folder)
    return folder


@pytest.fixture
def site():
    """The folder site/, served on loopback."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def copyfile(self, source, target):
            target.write(source.read(server.breaks_off_at))

    write("site/a.jsonl.gz", gzip.compress(b'{"text": "first"}'))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory="site")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.breaks_off_at = None  # bytes
        yield server
        server.shutdown()
