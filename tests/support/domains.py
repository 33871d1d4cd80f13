"""Builders of racks, spares and placement rules."""

import json
import tempfile
from pathlib import Path

from tests.support.builders import Cloud, report

GROUP_FILTERS = [
    "ServerGroupAffinityFilter",
    "ServerGroupAntiAffinityFilter",
    "ServerGroupAggregateAffinityFilter",
    "ServerGroupAggregateAntiAffinityFilter",
]
RULE_FILTERS = [
    "DiversityFilter",
    "QuorumDiversityFilter",
    "ExclusivityFilter",
    "NoExclusivityFilter",
    "AffinityFilter",
]
POOL_FILTERS = ["DynamicAggregateFilter", "AggregateInstanceExtraSpecsFilter", "NUMATopologyFilter"]

# One rule of each type at each level, named like "rack-affinity".
RULES = [
    {"name": f"{level}-{kind}", "type": kind, "level": level}
    for kind in ("affinity", "diversity", "quorum-diversity", "exclusivity")
    for level in ("host", "rack")
]


def cloud_of(*reports, rules=RULES, host_types=None, pool_options=None, config=None, **options):
    """A cloud with every filter of these topics on. With no weigher, ties go by name."""
    filters = ["ComputeFilter", *POOL_FILTERS, *GROUP_FILTERS, *RULE_FILTERS]
    with tempfile.TemporaryDirectory() as directory:
        section = dict(pool_options or {})
        for option, content in (("rules_file", rules), ("host_types_file", host_types)):
            if content is not None:
                section[option] = str(Path(directory, option))
                Path(section[option]).write_text(json.dumps(content))
        return Cloud(
            *reports,
            config={"dynamic_aggregates": section, **(config or {})},
            **{"enabled_filters": filters, "weight_classes": []} | options,
        )


def racked(host, rack, slots=16, **fields):
    """A host with room for `slots` instances of the builders' default size."""
    labels = ({"rack": rack} if rack else {}) | fields.pop("labels", {})
    return report(host, labels=labels, **{"memory_mb": 1024 * slots} | fields)


def under(*rules, **hints):
    """The fields of a request that names these placement rules."""
    return {"scheduler_hints": {"valet_groups": ",".join(rules), **hints}}


def profile(vcpus, memory_mb, disk_gb, **fields):
    return {"avail_vCPUs": vcpus, "avail_mem": memory_mb, "avail_local_disk": disk_gb, **fields}


def spare(host, rack="r1", fields=None, **types):
    """Each type has one profile or a list. Other keys of the report go in `fields`."""
    offered = {"mockup": profile(16, 32768, 500)} | types
    listed = {name: each if isinstance(each, list) else [each] for name, each in offered.items()}
    return racked(host, rack, candidate_host_types=listed, **(fields or {}))


def of_type(*types, **extra_specs):
    """The extra specs of a flavor that asks for these host types."""
    return {f"aggregate_instance_extra_specs:{name}": "true" for name in types} | extra_specs
