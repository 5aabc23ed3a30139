"""A loopback server of archives and git repositories."""

import asyncio
import hashlib
import io
import os
import subprocess
import tarfile
import zipfile

import anyio
from aiohttp import web


def tar(files, *, mode="w:gz"):
    """`files` maps a name to its content, or to the attributes of an entry that has none."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for attribute, value in content.items():
                    setattr(entry, attribute, value)
                archive.addfile(entry)
            else:
                data = content.encode() if isinstance(content, str) else content
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def zipped(files, *, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.connections = 0
        self.requests = []
        self.authorization = None
        """If set, the header that every request needs."""
        self.hanging = 0
        """How many requests under /hang are open."""
        self._replies = {}
        folder.mkdir()

    async def __aenter__(self):
        self._http = web.Server(self._handle, handler_cancellation=True)

        def accept():
            self.connections += 1
            return self._http()

        self._listener = await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        await self._http.shutdown(0.1)

    def offer(self, data, **fields):
        """Serves an archive, and returns the source that fetches it."""
        digest = hashlib.sha256(data).hexdigest()
        self._replies[f"/{digest}"] = {"body": data}
        return {"http": {"url": f"{self.url}/{digest}", "sha256": digest, **fields}}

    def serve(self, path, body=b"", **reply):
        """`body` may be a function of the request, which returns the whole response."""
        self._replies[path] = body if callable(body) else {"body": body, **reply}
        return self.url + path

    def redirect(self, path, target):
        self._replies[path] = {"status": 302, "headers": {"Location": target}}
        return self.url + path

    def commit(self, files, **fields):
        """Commits on the branch main, and returns the source that fetches it."""
        self.git("init", "--initial-branch=main")
        for name, content in files.items():
            path = self.folder / "repo" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            self.git("add", "--", name)
        self.git("commit", "--allow-empty", "--message=Change")
        return {"git": {"url": f"{self.url}/repo/.git", **fields}}

    def git(self, *arguments):
        (self.folder / "repo").mkdir(exist_ok=True)
        return subprocess.check_output(
            ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments],
            cwd=self.folder / "repo",
            env={"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"},
            text=True,
        ).strip()

    async def _handle(self, request):
        self.requests.append(request)
        if self.authorization not in (None, sent := request.headers.get("Authorization")):
            return web.Response(status=403, text=f"{sent} is wrong")
        if reply := self._replies.get(request.path):
            return reply(request) if callable(reply) else web.Response(**reply)
        if request.path.startswith("/hang"):
            self.hanging += 1
            try:
                await anyio.sleep_forever()
            finally:
                self.hanging -= 1
        return await self._git_backend(request)

    async def _git_backend(self, request):
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
        }
        done = await anyio.run_process(
            ["git", "http-backend"], input=await request.read(), env=variables, check=False
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return web.Response(
            status=int(headers.pop("Status", "200")[:3]), headers=headers, body=body
        )
