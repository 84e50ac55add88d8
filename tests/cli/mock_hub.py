"""As much of Hugging Face's API as a download needs, on a loopback port."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME, COMMIT = "org/tiny", "ab" * 20


class MockHub(ThreadingHTTPServer):
    """Serves `files`. Those in `stalled` stop halfway until `resume` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.stalled, self.broken, self.sent = {}, set(), set(), []
        self.resume = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": _etag(content)}
                for name, content in hub.files.items()
            ]
            self._reply(json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": name} for name in hub.files]
            self._reply(json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif name not in hub.files or (name in hub.broken and self.command == "GET"):
            self.send_error(404)
        else:
            if self.command == "GET":
                hub.sent.append(name)
            self._reply(hub.files[name], stalls=name in hub.stalled)

    do_HEAD = do_GET

    def _reply(self, content, stalls=False):
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", _etag(content))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(content[: len(content) // 2])
                self.server.resume.wait(120 if stalls else 0)
                self.wfile.write(content[len(content) // 2 :])

    def log_message(self, *_):
        pass


def _etag(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.resume.set()
            hub.shutdown()
