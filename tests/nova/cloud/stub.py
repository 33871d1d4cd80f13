"""Glance, Cinder and Neutron, as far as Nova and the worker need them."""

import json
import urllib.parse
import uuid

from tests.nova.cloud.settings import PROJECT
from tests.nova.cloud.web import WebServer, read_body, reply

_IMAGE = {
    "name": "image",
    "status": "active",
    "visibility": "public",
    "size": 1024,
    "disk_format": "raw",
    "container_format": "bare",
    "min_ram": 0,
    "min_disk": 0,
    "owner": PROJECT,
    "created_at": "2020-01-01T00:00:00Z",
    "updated_at": "2020-01-01T00:00:00Z",
}
_IMAGE_SCHEMA = {
    "name": "image",
    "properties": {key: {} for key in ("id", *_IMAGE)},
    "additionalProperties": {"type": "string"},
}
_VOLUME = {
    "name": "volume",
    "status": "available",
    "size": 10,
    "bootable": "true",
    "availability_zone": "nova",
    "attachments": [],
    "metadata": {},
    **dict.fromkeys(("description", "created_at", "volume_type", "snapshot_id")),
}


class Stub(WebServer):
    """Any image or volume exists. Ports and subnets are those in `neutron`, by kind and id."""

    def __init__(self):
        super().__init__(self._serve)
        self.neutron = {"ports": {}, "subnets": {}}

    def _serve(self, environ, start_response):
        read_body(environ)
        path = environ["PATH_INFO"].removesuffix(".json").strip("/").split("/")
        body = self._answer(path, dict(urllib.parse.parse_qsl(environ["QUERY_STRING"])))
        return reply(start_response, 404 if body is None else 200, json.dumps(body).encode())

    def _answer(self, path, query):
        match path:
            case ["v2", "images", image_id, *_]:
                return _IMAGE | {"id": image_id}
            case ["v2", "images"]:  # a snapshot is being made
                return _IMAGE | {"id": str(uuid.uuid4())}
            case ["v2", "schemas", _]:
                return _IMAGE_SCHEMA
            case ["v2.0", kind]:
                items = self.neutron.get(kind, {}).values()
                network = query.get("network_id")
                return {kind.replace("-", "_"): [i for i in items if i["network_id"] == network]}
            case ["v2.0", kind, item_id]:
                item = self.neutron[kind].get(item_id)
                return item and {kind.removesuffix("s"): item}
            case [*_, "volumes", volume_id]:
                return {"volume": _VOLUME | {"id": volume_id}}
            case _ if "attachments" in path:
                connection = {"driver_volume_type": "fake"}
                return {"attachment": {"id": str(uuid.uuid4()), "connection_info": connection}}
        return {"versions": [{"version": "3.70", "min_version": "3.0"}]}
