"""A user's dashboard, started as the user would."""

import http.client
import json
import re
from urllib.parse import urlencode

from harness import manifest, until


class Dashboard:
    def __init__(self, user, *flags, port=0):
        self.user, printed = user, user.write("dashboard.out", "")
        self.process = user.start("dashboard", f"--port={port}", *flags, into=printed.name)

        def address():
            assert self.process.poll() is None, printed.read_text()
            return re.search(r"(http://127\.0\.0\.1:(\d+))/\?token=(\S+)\n", printed.read_text())

        found = until(address)
        self.address, self.origin, self.token = found[0].strip(), found[1], found[3]
        self.port = int(found[2])

    def request(self, path, body=None, **headers):
        """The response and its content. A header that is None is left out."""
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        headers = {name.replace("_", "-"): value for name, value in headers.items() if value}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response, response.read()
        finally:
            connection.close()

    def get(self, path, **query):
        response, content = self.request(f"/api/{path}?{urlencode(query)}")
        assert response.status == 200, content
        return json.loads(content)


def suspended(count):
    """Jobs that cost no process."""
    jobs = [manifest(f"sweep-{at}", policy={"suspend": True}) for at in range(count)]
    for at, job in enumerate(jobs):
        job["metadata"]["labels"] = {"seed": str(at)}
    return jobs
