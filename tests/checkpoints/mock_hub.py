"""A loopback server with the endpoints of the Hugging Face hub that loading uses."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse


class MockHub(http.server.ThreadingHTTPServer):
    """Serves one repository under any name.

    Attributes:
        commits: Maps a commit hash to the directory of its files.
        references: Maps a branch or tag to a commit hash.
        failure: None, an HTTP status, "hang", "html", or "drop" for the download of the weights.
        lists_files: Whether the model info of a revision lists its files.
        requested_paths: The path of each request so far.
        endpoint: The base URL.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.commits = {}
        self.references = {}
        self.failure = None
        self.lists_files = True
        self.requested_paths = []
        self.stopped = threading.Event()
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class RequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requested_paths.append(self.path)
        if hub.failure == "hang":
            return hub.stopped.wait(30)
        if hub.failure == "html":
            return self.send_content(200, b"<html>Log in to the network</html>")
        if isinstance(hub.failure, int):
            return self.send_content(hub.failure)
        if not (match := re.search(r"/(?:revision|resolve)/([^/]+)/?(.*)", self.path)):
            return self.send_content(404)
        revision, file_name = map(urllib.parse.unquote, match.groups())
        commit = hub.references.get(revision, revision)
        if commit not in hub.commits:
            return self.send_content(404, **{"X-Error-Code": "RevisionNotFound"})
        if not file_name:
            directory = hub.commits[commit]
            paths = (path for path in directory.rglob("*") if path.is_file())
            files = [{"rfilename": str(path.relative_to(directory))} for path in paths]
            model_info = {
                "id": "model",
                "sha": commit,
                "siblings": files if hub.lists_files else None,
            }
            return self.send_content(200, json.dumps(model_info).encode())
        path = hub.commits[commit] / file_name
        if not path.is_file():
            return self.send_content(404, **{"X-Error-Code": "EntryNotFound"})
        content = path.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        is_dropped = hub.failure == "drop" and path.suffix == ".safetensors"
        return self.send_content(200, content, 100 if is_dropped else None, **headers)

    do_HEAD = do_GET

    def send_content(self, status, content=b"", byte_limit=None, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:byte_limit])

    def log_message(self, *arguments):
        pass
