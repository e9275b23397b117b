"""Reverse proxies on the loopback address: nginx, and a small one that keeps what passes through it."""

import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

from tests.serving import wait_for

NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location /lab/ {{
            proxy_pass http://127.0.0.1:{service}/;
            proxy_set_header Host $http_host;
            client_max_body_size 20m;
            proxy_request_buffering off;
        }}
        location / {{ return 404; }}
    }}
}}
"""


@contextmanager
def run_nginx(server, folder):
    """Yields the page's address, below `/lab`. The requests are in `folder / "access.log"`."""
    if not (program := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        pytest.skip("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(NGINX.format(port=port, service=server.port))
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            # It writes this file once it is listening.
            wait_for(lambda: (folder / "nginx.pid").exists() or process.poll() is not None, 60)
            assert process.poll() is None
            yield f"http://127.0.0.1:{port}/lab/"
        finally:
            process.kill()


class Sent(NamedTuple):
    path: str
    headers: str
    body: bytes


@contextmanager
def run_proxy(server):
    """Yields the page's address behind the proxy, and the list of requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(Sent(self.path, str(self.headers), body))
            connection = HTTPConnection("127.0.0.1", server.port)
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())
            connection.close()

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 64

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}/", requests
        proxy.shutdown()
