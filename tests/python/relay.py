"""Stands between a daemon and its store, on loopback, so that a test can meddle with requests."""

import contextlib
import http.client
import ssl
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from seaweed import HOST


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Relay"

    def is_commit(self) -> bool:
        return self.command == "PUT" and self.path.endswith("/head")

    def forward(self) -> tuple[http.client.HTTPResponse, bytes]:
        connection = http.client.HTTPConnection(HOST, self.server.store_port)
        with contextlib.closing(connection):
            connection.request(self.command, self.path, self.body, dict(self.headers))
            response = connection.getresponse()
            return response, response.read()

    def pass_on(self) -> None:
        response, body = self.forward()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = False

    def refuse(self, status: int, code: str) -> None:
        body = f"<Error><Code>{code}</Code></Error>".encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def serve(self) -> None:
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.close_connection = True
        with contextlib.suppress(OSError, http.client.HTTPException):
            self.server.handle(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve  # noqa: N815

    def log_message(self, format: str, *args: object) -> None:
        pass


class Relay(ThreadingHTTPServer):
    """`handle` decides about each request. If it does not pass one on, the connection is closed."""

    request_queue_size = 128

    def __init__(self, store_port: int, tls: ssl.SSLContext | None = None) -> None:
        super().__init__((HOST, 0), Exchange)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.store_port = store_port
        self.handle: Callable[[Exchange], object] = Exchange.pass_on
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request: object, client_address: object) -> None:
        """A daemon that hangs up is no news."""

    def close(self) -> None:
        self.shutdown()
        self.server_close()
