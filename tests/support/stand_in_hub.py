"""As much of the Hub as `kernels` and `huggingface_hub` need to read one repository, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """A context manager. `kind` is "kernel" or "model"."""

    request_queue_size = 64  # the client downloads on several connections at once

    def __init__(self, repo_id, kind):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repo_id, self.kind, self.trusted = repo_id, kind, True
        self.branches, self.commits = {}, {}
        self.requests = []  # every path
        self.files_asked = []  # (revision, name)

    def push(self, branch, files):
        """Make these files, by name, the branch's whole next commit, and return its id."""
        commit = hashlib.sha1(f"commit {len(self.commits)}".encode()).hexdigest()
        self.branches[branch], self.commits[commit] = commit, files
        return commit

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, path, query):
        """The status, the headers and the body."""
        self.requests.append(path)
        if path == f"/api/organizations/{self.repo_id.partition('/')[0]}/overview":
            return _json({"name": self.repo_id.partition("/")[0], "trustedKernelPublisher": self.trusted})
        api = f"/api/{self.kind}s/{self.repo_id}/"
        site = f"/{self.repo_id}/" if self.kind == "model" else f"/{self.kind}s/{self.repo_id}/"
        if not path.startswith((api, site)):
            return _missing("RepoNotFound")
        verb, revision, name = [*path.removeprefix(api).removeprefix(site).split("/", 2), "", ""][:3]
        if verb == "refs":
            heads = [{"name": b, "ref": f"refs/heads/{b}", "targetCommit": c} for b, c in self.branches.items()]
            return _json({"branches": heads, "tags": [], "converts": []})
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return _missing("RevisionNotFound")
        files = self.commits[commit]
        if verb == "revision":
            return _json({"id": self.repo_id, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if verb == "tree":
            return _json(_tree(files, name, query.get("recursive", [""])[0].lower() == "true"))
        self.files_asked.append((revision, name))
        if name not in files:
            return _missing("EntryNotFound", {"X-Repo-Commit": commit})
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_blob_id(files[name])}"'}, files[name]


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _missing(code, headers=()):
    return 404, {"X-Error-Code": code, **dict(headers)}, b""


def _blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _tree(files, folder, recursive):
    prefix, entries = folder and f"{folder}/", {}
    for name, data in files.items():
        if name.startswith(prefix):
            child, below, _ = name.removeprefix(prefix).partition("/")
            if below:
                entries[prefix + child] = {"type": "directory", "oid": "0" * 40}
            if recursive or not below:
                entries[name] = {"type": "file", "oid": _blob_id(data), "size": len(data)}
    return [{"path": path, **entry} for path, entry in entries.items()]


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        url = urlsplit(self.path)
        status, headers, body = self.server.answer(unquote(url.path), parse_qs(url.query))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass
