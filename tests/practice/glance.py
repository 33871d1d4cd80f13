"""Glance, as far as the `openstack` command needs it to find one image by name."""

import json

from tests.nova.cloud.settings import IMAGE
from tests.nova.cloud.web import WebServer, reply

_IMAGE = {"id": IMAGE, "name": "debian", "status": "active"}


class Glance(WebServer):
    def __init__(self):
        super().__init__(self._serve)

    def _serve(self, environ, start_response):
        link = {"rel": "self", "href": f"{self.url}/v2/"}
        answers = {
            "/": {"versions": [{"id": "v2.0", "status": "CURRENT", "links": [link]}]},
            "/v2/images": {"images": [_IMAGE]},
            f"/v2/images/{IMAGE}": _IMAGE,
        }
        body = answers.get(environ["PATH_INFO"])
        return reply(start_response, 200 if body else 404, json.dumps(body or {}).encode())
