"""A stand-in on loopback for the Hugging Face Hub, with one dataset."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40


@contextmanager
def serving_hub(repository, files):
    """Gives its URL. `files` has the bytes of each, by its path."""
    hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
    about = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    pages = {f"/datasets/{repository}/resolve/{COMMIT}/{name}": content for name, content in files.items()}
    for revision in ("main", COMMIT):
        pages[f"/api/datasets/{repository}/revision/{revision}"] = json.dumps(about).encode()
        pages[f"/api/datasets/{repository}/tree/{revision}"] = json.dumps(tree).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = pages.get(self.path.partition("?")[0])
            self.send_response(404 if body is None else 200)
            if body is None:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
