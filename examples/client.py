#!/usr/bin/env python3
"""A client of gridlb's HTTP API that needs only Python. Import it, or run it to see a small sweep.

    export GRIDLB_URL=$(gridlb api) GRIDLB_TOKEN=$(gridlb token create python --scope full)
    python3 client.py

For a site that signed its own certificate, set GRIDLB_CERTIFICATE to a file from `gridlb api --certificate`.
"""

import base64
import json
import os
import ssl
import uuid
from collections.abc import Iterator, Mapping
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import urlencode, urlsplit


class Problem(Exception):
    """A refusal. Its text gives the cause and the next step."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Client:
    def __init__(self, url: str, token: str, certificate: str | None = None) -> None:
        self.url, self.token, self.certificate = urlsplit(url), token, certificate
        if self.url.scheme != "https" and self.url.hostname not in ("localhost", "127.0.0.1", "::1"):
            raise ValueError(f"{url} would carry the token in clear: use https")

    def call(self, method: str, route: str, body: object = None, **query: object) -> bytes:
        connection = HTTPConnection(self.url.netloc)
        if self.url.scheme == "https":
            connection = HTTPSConnection(
                self.url.netloc, context=ssl.create_default_context(cafile=self.certificate)
            )
        path = f"{self.url.path.rstrip('/')}/api/v1/{route}?{urlencode(query)}"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        try:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            answer = response.read()
        finally:
            connection.close()
        if response.status != 200:
            raise Problem(**json.loads(answer))
        return answer

    def get(self, route: str, **query: object) -> Any:
        return json.loads(self.call("GET", route, **query))

    def submit(self, files: Mapping[str, bytes] | None = None, **job: object) -> str:
        """Takes the fields of `NewJob`, and returns the job's id."""
        job["files"] = [
            {"name": name, "content": base64.b64encode(content).decode(), "base64": True}
            for name, content in (files or {}).items()
        ]
        job.setdefault("uuid", str(uuid.uuid4()))
        try:
            answer = self.call("POST", "jobs", job)
        except ConnectionError:
            # The UUID makes a repeat safe, whether or not the first try arrived.
            answer = self.call("POST", "jobs", job)
        return str(json.loads(answer)["id"])

    def wait(self, job: str) -> str:
        """Returns the state in which the job ended."""
        state = "pending"
        while state in ("pending", "running", "suspended", "unreachable"):
            # In steps, since a proxy may cut off a long silence.
            state = self.get(f"jobs/{job}/wait", timeout_ms=30_000)["state"]
        return state

    def log(self, task: str, channel: str = "stdout") -> str:
        return self.call("GET", f"jobs/{task}/logs", channel=channel).decode(errors="replace")

    def file(self, task: str, path: str) -> bytes:
        return self.call("GET", f"jobs/{task}/file", path=path)

    def jobs(self, **query: object) -> Iterator[dict[str, Any]]:
        """Every job that the query picks, newest first."""
        while True:
            page = self.get("jobs", **query)
            yield from page["jobs"]
            if page["next"] is None:
                return
            query["before"] = page["next"]


def main() -> None:
    grid = Client(os.environ["GRIDLB_URL"], os.environ["GRIDLB_TOKEN"], os.environ.get("GRIDLB_CERTIFICATE"))
    words = ["grid", "site", "job"]
    job = grid.submit(
        name="count",
        script='echo "counting $1"; grep -c "$1" text > count',
        lines=words,
        files={"text": b"a grid has sites\neach site runs a job\n"},
    )
    print(job, grid.wait(job))
    for index in range(1, len(words) + 1):
        print(grid.log(f"{job}.{index}").strip(), "gave", int(grid.file(f"{job}.{index}", "count")))
    print("sweeps so far:", sum(1 for _ in grid.jobs(name="count")))


if __name__ == "__main__":
    main()
