"""The worker asks hosts for the traits and resources that each release's own scheduler would."""

import json
import subprocess
import urllib.parse
from pathlib import Path

import pytest

from scheduler_worker.engine.prefilters import marks
from scheduler_worker.engine.prefilters.releases import FIRST_ASKED_BY, Release
from tests.releases.environments import PYTHONS, python_of
from tests.support.builders import Cloud, new_uuids, report

OPTIONS = {"image_metadata_prefilter": True, "query_placement_for_image_type_support": True}
# Those of an image's format, architecture and devices, which the table does not list one by one.
OF_IMAGES = (
    "COMPUTE_ARCH_",
    "COMPUTE_GRAPHICS_MODEL_",
    "COMPUTE_IMAGE_TYPE_",
    "COMPUTE_NET_VIF_MODEL_",
    "COMPUTE_STORAGE_BUS_",
    "HW_ARCH_",
)


@pytest.fixture(scope="module")
def nova(release):
    command = [python_of(release), "-m", "tests.releases.ask_nova"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


def terms_in(query):
    """Placement's parameters, each with one trait or one amount."""
    pairs = urllib.parse.parse_qsl(query)
    return {(name, term) for name, terms in pairs if name != "limit" for term in terms.split(",")}


def terms_of(demand):
    terms = {
        ("root_required", each) for each in (*demand.root_required, "!COMPUTE_STATUS_DISABLED")
    }
    for group in demand.groups:
        traits = [*group.required_traits, *(f"!{trait}" for trait in group.forbidden_traits)]
        terms |= {("required" + group.suffix, trait) for trait in traits}
        terms |= {("resources" + group.suffix, f"{x}:{n}") for x, n in group.resources.items()}
    return terms


def test_each_flavor_and_image_asks_for_what_the_releases_own_scheduler_does(nova):
    traits = list(nova["vtpm_traits"])
    traits += [marks.DECLARES_OWNER] * (nova["version"] >= Release.NOVA_34)
    host = report("a", traits=traits, nova_conductor_version=nova["version"])
    cloud = Cloud(host, config={"scheduler": OPTIONS})
    prefilter = cloud.scheduler.engine.prefilter

    assert len(nova["answers"]) > 200
    for answer in nova["answers"]:
        request = prefilter(cloud.reader.read(answer["spec"], new_uuids(1)), cloud.cache)
        what = request.flavor.extra_specs, request.image
        assert terms_of(request.granular) == terms_in(answer["query"]), what


def test_the_table_has_the_releases_version_and_the_traits_that_it_asks_for(nova, release):
    own = dict(zip(PYTHONS, Release, strict=True))[release]
    listed = set().union(*(traits for first, traits in FIRST_ASKED_BY.items() if first <= own))
    # A port's trait needs a Neutron to ask.
    asked = {"COMPUTE_REMOTE_MANAGED_PORTS"}
    for answer in nova["answers"]:
        if "trait:" not in json.dumps(answer["spec"]) and "traits_required" not in str(answer):
            terms = terms_in(answer["query"])
            asked |= {term for name, term in terms if "required" in name and term[0] != "!"}

    assert own == nova["version"]
    assert listed <= asked
    assert all(trait.startswith(OF_IMAGES) for trait in asked - listed)
