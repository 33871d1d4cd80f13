"""JSON over loopback HTTP: a server for WSGI applications, and a client."""

import http.client
import json
import socketserver
import threading
import urllib.parse
from wsgiref import simple_server

from tests.support.servers import LOOPBACK


class _QuietHandler(simple_server.WSGIRequestHandler):
    def log_message(self, *args):
        pass


class WebServer(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, application, port=0):
        super().__init__((LOOPBACK, port), _QuietHandler)
        self.set_app(application)
        self.url = f"http://{LOOPBACK}:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


def read_body(environ):
    return environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))


def reply(start_response, status, content):
    """Answer a WSGI request with bytes of JSON."""
    start_response(
        f"{status} {http.HTTPStatus(status).phrase}", [("Content-Type", "application/json")]
    )
    return [content]


class Api:
    """Call it with a method, a path and a body, and it returns the answer or raises."""

    def __init__(self, port, version, root="", token=lambda: "admin"):
        self.port = port
        self.url = f"http://{LOOPBACK}:{port}{root}"
        self._root = root
        self._version = version
        self._token = token

    def __call__(self, method, path, body=None):
        status, content = self.send(method, path, body and json.dumps(body), self._version)
        if status >= 400:
            raise RuntimeError(f"{method} {path}: {status} {content.decode()}")
        return json.loads(content or "{}")

    def send(self, method, path, content, version, headers=()):
        usual = {
            "Content-Type": "application/json",
            "Accept": "application/json",
            "X-Auth-Token": self._token(),
            "OpenStack-API-Version": version,
        }
        connection = http.client.HTTPConnection(LOOPBACK, self.port, timeout=120)
        try:
            connection.request(method, self._root + path, content or None, usual | dict(headers))
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


class Proxy(WebServer):
    """Stands before an API and lists the calls. A test may replace `intercept` to spoil some."""

    def __init__(self, api):
        super().__init__(self._serve)
        self._api = api
        self.calls = []
        # The token that came with each call.
        self.tokens = []
        self.intercept = lambda call, forward: forward()

    def _serve(self, environ, start_response):
        method, content = environ["REQUEST_METHOD"], read_body(environ)
        path = "?".join(filter(None, [environ["PATH_INFO"], environ["QUERY_STRING"]]))
        version = environ.get("HTTP_OPENSTACK_API_VERSION", "")
        call = f"{method} {urllib.parse.unquote(path)}"
        self.calls.append(call)
        self.tokens.append(token := environ.get("HTTP_X_AUTH_TOKEN", ""))
        headers = {"Host": environ["HTTP_HOST"], "X-Auth-Token": token}
        answer = self.intercept(
            call, lambda: self._api.send(method, path, content, version, headers)
        )
        return reply(start_response, *answer)

    def handle_error(self, request, client_address):
        pass  # a client that has timed out is gone by the time of its answer
