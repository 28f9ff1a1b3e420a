"""The other end of a webhook, and a scrape of the metrics."""

import contextlib
import json
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client.parser import text_string_to_metric_families

SECRET = "s3cret-path"


class Receiver(ThreadingHTTPServer):
    """`answer` gives the status for a body. None stands for no answer until the test ends."""

    def __init__(self, host):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}/{SECRET}"
        self.bodies, self.paths, self.ended = [], [], threading.Event()
        self.answer = lambda body: 200

    def events(self, job):
        return [body["event"] for body in self.bodies if body["job"]["name"] == job]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.answer(body)
        self.server.paths.append(self.path)
        self.server.bodies.append(body)
        if status is None:
            self.server.ended.wait()
            return
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def receiving(host="127.0.0.1"):
    with Receiver(host) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.ended.set()
            receiver.shutdown()


def parse(text):
    """Each sample's value, by its name without the prefix and the values of its labels."""
    return {
        (sample.name.removeprefix("paceline_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(url, token):
    """The samples, or the status of a refusal."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=60) as response:
            return parse(response.read().decode())
    except urllib.error.HTTPError as error:
        return error.code
