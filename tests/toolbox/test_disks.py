"""Downloads and exports on a disk that is full, odd or shared."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from helpers import (
    POSIX,
)

from gptlet.toolbox.sources.sources import find_sources


def test_two_downloads_of_one_url_both_get_the_whole_file():
    body, half_sent = b"some words " * 300_000, [threading.Event(), threading.Event()]
    arrivals = iter(half_sent)

    class Slow(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200), self.end_headers(), self.wfile.write(body[: 2**21])
            time.sleep(0.2)
            next(arrivals).set()
            half_sent[1].wait(30)
            self.wfile.write(body[2**21 :])

    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server, ThreadPoolExecutor(3) as pool:
        pool.submit(server.serve_forever)
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.txt"
            first = pool.submit(lambda: find_sources([url])[0].path.read_bytes())
            half_sent[0].wait(30)
            assert find_sources([url])[0].path.read_bytes() == first.result() == body
        finally:
            server.shutdown()


@POSIX
def test_a_gguf_file_that_finds_no_room_is_named(trained, cli):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        status, _, err = cli("export", trained, "--out=a.gguf")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 2 and "error: a.gguf: " in err and "disk space" in err and not Path("a.gguf").exists()


@POSIX
def test_export_names_a_loop_of_links(trained, cli):
    os.symlink("loop", "loop")
    status, _, err = cli("export", trained, "--out=loop/a")
    assert status == 2 and "loop/a" in err
