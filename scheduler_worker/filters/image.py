"""Image properties that test what a hypervisor can run."""

from scheduler_worker.plugin import Filter, Mask, Request, Search

_PROPERTIES = ("hw_architecture", "img_hv_type", "hw_vm_mode")


class ImagePropertiesFilter(Filter):
    once_per_request = True
    run_on_rebuild = True

    def applies(self, request: Request) -> bool:
        return any(map(request.image.properties.get, _PROPERTIES))

    def mask(self, search: Search) -> Mask:
        wanted = tuple(map(search.request.image.properties.get, _PROPERTIES))
        offers = search.fleet.categories(
            "supported_instances", lambda node: node.report.facts.supported_instances
        )
        return offers.judge(
            wanted,
            lambda triples: any(
                all(want in (None, offer) for want, offer in zip(wanted, triple, strict=True))
                for triple in triples
            ),
        )
