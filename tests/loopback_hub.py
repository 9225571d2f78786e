"""A Hub in memory, on a loopback port, with the routes that the real client uses."""

import base64
import hashlib
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from support import environment

TOKEN = "hf_loopback"
REPO = r"([^/]+/[^/]+)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = defaultdict(lambda: {"main": {}})  # repository -> branch -> path -> bytes
        self.private = set()
        self.read_only = set()
        self.history = defaultdict(list)  # repository -> its branch's files after each commit

    def environment(self, home):
        """For a process that is to talk to this Hub and no other."""
        inherited = {k: v for k, v in environment().items() if not k.startswith("HF_HUB")}
        local = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}
        return inherited | local | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def files(self, repo, revision):
        branches = self.repos[repo]
        by_commit = {commit(files): files for files in branches.values()}
        return branches.get(revision, by_commit.get(revision))


def commit(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


@contextmanager
def serve():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def route(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for pattern, action in {
            r"/api/repos/create": self.create,
            r"/api/validate-yaml": lambda body: self.reply({}),
            rf"/api/models/{REPO}/auth-check/write": self.check_write_access,
            rf"/api/models/{REPO}/preupload/(.+)": self.preupload,
            rf"/api/models/{REPO}/commit/(.+)": self.commit,
            rf"/api/models/{REPO}/branch/(.+)": self.branch,
            rf"/api/models/{REPO}/tree/([^/]+)(?:/(.*))?": self.tree,
            rf"/api/models/{REPO}(?:/revision/(.+))?": self.info,
            rf"/{REPO}/resolve/([^/]+)/(.+)": self.resolve,
        }.items():
            if match := re.fullmatch(pattern, urlsplit(self.path).path):
                parts = [unquote(part) for part in match.groups() if part is not None]
                if parts and not self.may_see(parts[0]):
                    return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
                return action(body, *parts)
        return self.reply({}, 404)

    do_GET = do_HEAD = do_POST = route

    def may_see(self, repo):
        signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        return repo in self.server.repos and (signed_in or repo not in self.server.private)

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def create(self, body):
        request = json.loads(body)
        repo = f"{request['organization'] or 'user'}/{request['name']}"
        existed = repo in self.server.repos
        self.server.repos[repo]
        if not existed and (request.get("private") or request.get("visibility") == "private"):
            self.server.private.add(repo)
        self.reply({"url": f"{self.server.url}/{repo}"}, 409 if existed else 200)

    def check_write_access(self, body, repo):
        self.reply({}, 403 if repo in self.server.read_only else 200)

    def branch(self, body, repo, name):
        self.server.repos[repo].setdefault(name, dict(self.server.repos[repo]["main"]))
        self.reply({})

    def preupload(self, body, repo, revision):
        regular = {"uploadMode": "regular", "shouldIgnore": False}
        self.reply({"files": [{"path": f["path"], **regular} for f in json.loads(body)["files"]]})

    def commit(self, body, repo, revision):
        branches = self.server.repos[repo]
        if repo in self.server.read_only:
            return self.reply({}, 403)
        if revision not in branches:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        files, result = branches[revision], {}
        if "create_pr" in urlsplit(self.path).query:
            files = branches["refs/pr/1"] = dict(files)
            result["pullRequestUrl"] = f"{self.server.url}/{repo}/discussions/1"
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        self.server.history[repo].append(dict(files))
        url = f"{self.server.url}/{repo}/commit/{commit(files)}"
        return self.reply(result | {"commitUrl": url, "commitOid": commit(files)})

    def info(self, body, repo, revision="main"):
        files = self.server.files(repo, revision)
        if files is None:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        facts = {"id": repo, "sha": commit(files), "private": repo in self.server.private}
        return self.reply(facts | {"siblings": [{"rfilename": name} for name in files]})

    def tree(self, body, repo, revision, folder=""):
        files = self.server.files(repo, revision).items()
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files
        ]
        self.reply([entry for entry in entries if entry["path"].startswith(folder)])

    def resolve(self, body, repo, revision, path):
        files = self.server.files(repo, revision)
        if files is None:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit(files)}
        if path not in files:
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        return self.reply(
            files[path], 200, headers | {"ETag": hashlib.sha1(files[path]).hexdigest()}
        )

    def log_message(self, *_):
        pass
