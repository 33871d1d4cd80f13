"""The parts of Placement's API that a scheduler and its bridge use."""

import random
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import os_resource_classes as orc
import os_traits
from oslo_config import cfg

from scheduler_worker.bus.wire.reply import PLACEMENT_VERSION
from scheduler_worker.model.errors import AllocationUpdateFailed, SchedulerUnavailable
from scheduler_worker.model.value import Value
from scheduler_worker.openstack.placement.rest import RestService

CONTENTION_DEADLINE = 10.0

# Amounts by resource class, by provider UUID.
Allocations = dict[str, dict[str, int]]
# One way to place a request, in Placement's form: `allocations` and `mappings`.
Candidate = dict[str, Any]


class Consumer(Value, frozen=True):
    """What an instance holds. Placement has no generation for one that holds nothing."""

    allocations: Allocations = {}
    generation: int | None = None
    project_id: str | None = None
    user_id: str | None = None

    def document(self) -> dict[str, Any]:
        return {
            "allocations": {uuid: {"resources": held} for uuid, held in self.allocations.items()},
            "consumer_generation": self.generation,
            "project_id": self.project_id,
            "user_id": self.user_id,
        }


class Refused(Exception):
    """A provider has no room, or is gone. Placement's text names it."""


def allocations_of(document: Mapping[str, Any]) -> Allocations:
    return {provider: held["resources"] for provider, held in document["allocations"].items()}


class Placement:
    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._call = RestService(conf, "placement", "placement", PLACEMENT_VERSION).call

    def providers(self, request_id: str | None = None, /, **filters: str) -> list[dict[str, Any]]:
        reply = self._call("GET", "/resource_providers", query=filters, request_id=request_id)
        return list(reply.body["resource_providers"])

    def disabled(self, request_id: str | None) -> set[str]:
        """The UUIDs of disabled nodes. nova-api marks a node before it says that it is disabled."""
        marked = self.providers(request_id, required=os_traits.COMPUTE_STATUS_DISABLED)
        return {provider["uuid"] for provider in marked}

    def provider(self, uuid: str, aspect: str) -> dict[str, Any] | None:
        """A provider's `inventories`, `usages`, `traits` or the like. None if it is gone."""
        reply = self._call(
            "GET", f"/resource_providers/{uuid}/{aspect}", expected=[HTTPStatus.NOT_FOUND]
        )
        return None if reply.status == HTTPStatus.NOT_FOUND else reply.body

    def aggregates_of(self, uuid: str) -> list[str]:
        found = self.provider(uuid, "aggregates")
        return found["aggregates"] if found else []

    def candidates(
        self, query: Sequence[tuple[str, str]], request_id: str | None
    ) -> list[Candidate]:
        """Raises Refused if the query names a trait or class that Placement does not know."""
        reply = self._call(
            "GET",
            "/allocation_candidates",
            query=query,
            expected=[HTTPStatus.BAD_REQUEST],
            request_id=request_id,
        )
        if reply.status == HTTPStatus.BAD_REQUEST:
            raise Refused(reply.body["errors"][0]["detail"])
        return list(reply.body["allocation_requests"])

    def summaries(self, resource_class: str) -> dict[str, Any]:
        """By UUID, the capacity, use and traits of every provider in a tree that has some free."""
        reply = self._call(
            "GET", "/allocation_candidates", query={"resources": f"{resource_class}:1"}
        )
        return dict(reply.body["provider_summaries"])

    def custom_classes(self) -> list[str]:
        names = (
            each["name"] for each in self._call("GET", "/resource_classes").body["resource_classes"]
        )
        return list(filter(orc.is_custom, names))

    def consumer(self, uuid: str, request_id: str | None = None) -> Consumer:
        found = self._call("GET", f"/allocations/{uuid}", request_id=request_id).body
        owner = found.get("project_id"), found.get("user_id")
        return Consumer(allocations_of(found), found.get("consumer_generation"), *owner)

    def write(self, consumers: Mapping[str, Consumer], request_id: str | None = None) -> None:
        """Replace the consumers' allocations, all or none. Each names the generation it replaces.

        Raises Refused, or AllocationUpdateFailed if a consumer has another generation.
        """
        deadline = time.monotonic() + CONTENTION_DEADLINE
        while time.monotonic() < deadline:
            if self.try_to_write(consumers, request_id):
                return
            time.sleep(random.uniform(0, 0.2))
        raise SchedulerUnavailable("Placement is too busy to take the claim.")

    def try_to_write(self, consumers: Mapping[str, Consumer], request_id: str | None) -> bool:
        """As `write`, but returns False if others were writing to the same providers."""
        method, path = "POST", "/allocations"
        body = {uuid: consumer.document() for uuid, consumer in consumers.items()}
        if len(body) == 1:
            [(uuid, body)] = body.items()
            method, path = "PUT", f"/allocations/{uuid}"
        expected = [HTTPStatus.BAD_REQUEST, HTTPStatus.CONFLICT]
        reply = self._call(method, path, body=body, expected=expected, request_id=request_id)
        if reply.status == HTTPStatus.NO_CONTENT:
            return True
        error = reply.body["errors"][0]
        if error.get("code") != "placement.concurrent_update":
            raise Refused(error["detail"])
        if "consumer generation conflict" in error["detail"]:
            raise AllocationUpdateFailed(
                f"Failed to update allocations for consumer {', '.join(consumers)}. "
                "Something else is changing them."
            )
        return False
