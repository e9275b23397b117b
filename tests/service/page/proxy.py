"""A reverse proxy on the loopback address, which keeps what passes through it."""

import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Sent(NamedTuple):
    path: str
    headers: str
    body: bytes


@contextmanager
def run_proxy(server, prefix=""):
    """Yields the page's address behind the proxy, and the list of requests. Paths outside `prefix` get a 404."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(Sent(self.path, str(self.headers), body))
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            connection = HTTPConnection("127.0.0.1", server.port)
            connection.request(self.command, self.path.removeprefix(prefix), body, dict(self.headers))
            answer = connection.getresponse()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())
            return connection.close()

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 64

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}{prefix}/", requests
        proxy.shutdown()
