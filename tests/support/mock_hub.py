"""A mock Hugging Face Hub on the loopback address, with the routes that huggingface_hub calls."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import RepoCard

TOKEN = "hf_mockTokenThatMustNeverBePrinted"
LFS_MIN_BYTES = 2000
_REPO = r"([\w.-]+/[\w.-]+?)"


def compute_git_oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def compute_remote_oid(content):
    is_lfs = len(content) >= LFS_MIN_BYTES
    return hashlib.sha256(content).hexdigest() if is_lfs else compute_git_oid(content)


@dataclass
class Repo:
    private: bool = False
    commits: dict = field(default_factory=dict)

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files, sha=None):
        sha = sha or compute_git_oid(repr((list(self.commits), sorted(files))).encode())
        self.commits[sha] = files
        return self.head


class MockHub(ThreadingHTTPServer):
    """Each of `faults` is [substring of "METHOD path", HTTP status or "cut", remaining count]."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.faults, self.plain_files = {}, {}, [], {}
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
        }
        self.env |= {"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def add(self, name, files, sha=None):
        return self.repos.setdefault(name, Repo()).commit(dict(files), sha)

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route_request(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        size = int(self.headers.get("Content-Length", 0))
        fault = next((f for f in hub.faults if f[0] in f"{self.command} {path}" and f[2]), None)
        if fault:
            fault[2] -= 1
        if fault and fault[1] == "cut":
            self.rfile.read(size // 2)
            return self.connection.close()
        self.body = self.rfile.read(size)
        if fault:
            echo = {"error": f"refused {self.headers.get('Authorization')}"}
            return self.reply(echo, fault[1], Retry_After=0)
        if path in hub.plain_files:
            # Like Moonshine's download server, reject a library's default User-Agent.
            is_allowed = self.headers["User-Agent"].startswith("moonshine-export")
            return self.reply(hub.plain_files[path], 200 if is_allowed else 403)
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        for pattern, handler in (
            ("/api/repos/create", self.create_repo),
            ("/api/validate-yaml", self.validate_card),
            (r"/lfs/(\w+)", self.store_blob),
            (rf"/{_REPO}\.git/info/lfs/objects/batch", self.handle_lfs_batch),
        ):
            if match := re.fullmatch(pattern, path):
                return handler(*match.groups())
        match = re.fullmatch(
            rf"/api/models/{_REPO}(?:/(revision|tree|preupload|commit)/([^/]+)/?())?", path
        )
        match = match or re.fullmatch(rf"/{_REPO}/(resolve)/([^/]+)/(.+)", path)
        if not match or match[1] not in hub.repos:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        name, action, revision, file = match.groups()
        self.repo, self.name, self.file = hub.repos[name], name, file
        commits = [self.repo.head] if revision in (None, "main") else list(self.repo.commits)
        self.sha = next(
            (c for c in commits if revision in (None, "main") or c.startswith(revision)), None
        )
        if self.sha is None:
            return self.reply({"error": "Invalid revision"}, 404, X_Error_Code="RevisionNotFound")
        self.files = self.repo.commits[self.sha]
        return getattr(self, f"handle_{action or 'revision'}")()

    do_GET = do_HEAD = do_POST = do_PUT = route_request

    def validate_card(self):
        """The hub's template allows only these links to a licence."""
        metadata = RepoCard(json.loads(self.body)["content"]).data
        link = metadata.get("license_link", "LICENSE")
        if re.fullmatch(r"LICENSE(\.md)?|https://.*", link):
            return self.reply({"errors": [], "warnings": []})
        return self.reply({"errors": [{"message": '"license_link" must be a valid uri'}]}, 400)

    def create_repo(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        if name in self.server.repos:
            return self.reply({"error": "exists"}, 409)
        self.server.add(name, {".gitattributes": b"*.ort filter=lfs\n"})
        self.server.repos[name].private = request.get("visibility") == "private"
        return self.reply({"url": f"{self.server.url}/{name}"})

    def handle_revision(self):
        siblings = [
            {"rfilename": path, "size": len(content)} for path, content in self.files.items()
        ]
        self.reply(
            {"id": self.name, "sha": self.sha, "private": self.repo.private, "siblings": siblings}
        )

    def handle_tree(self):
        self.reply(
            [
                {"type": "file", "path": p, "size": len(c), "oid": compute_git_oid(c)}
                for p, c in self.files.items()
            ]
        )

    def handle_resolve(self):
        if self.file not in self.files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=self.sha)
        content = self.files[self.file]
        return self.reply(content, X_Repo_Commit=self.sha, ETag=f'"{compute_git_oid(content)}"')

    def handle_preupload(self):
        self.reply(
            {
                "files": [
                    {
                        "path": file["path"],
                        "uploadMode": "lfs" if file["size"] >= LFS_MIN_BYTES else "regular",
                        "shouldIgnore": False,
                        "oid": compute_remote_oid(self.files[file["path"]])
                        if file["path"] in self.files
                        else None,
                    }
                    for file in json.loads(self.body)["files"]
                ]
            }
        )

    def handle_lfs_batch(self, _):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.server.blobs:
                blob["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{blob['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def store_blob(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            return self.reply({}, 400)
        self.server.blobs[oid] = self.body
        return self.reply({})

    def handle_commit(self):
        files = dict(self.files)
        for line in map(json.loads, self.body.splitlines()):
            operation, value = line["key"], line["value"]
            if operation == "header" and value.get("parentCommit", self.sha) != self.sha:
                return self.reply({"error": "A commit has happened since"}, 412)
            if operation == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif operation == "deletedFile":
                del files[value["path"]]
        sha = self.repo.commit(files)
        return self.reply(
            {"commitOid": sha, "commitUrl": f"{self.server.url}/{self.name}/commit/{sha}"}
        )
