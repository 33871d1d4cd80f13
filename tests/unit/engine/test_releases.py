"""What the worker asks of hosts whose Nova is older, or is being upgraded."""

import pytest

from tests.support import builders
from tests.support.builders import report

TPM = "COMPUTE_SECURITY_TPM_"
# What libvirt's driver reports of a vTPM.
YOGA = [TPM + "1_2", TPM + "2_0"]
WITH_MODELS = [*YOGA, TPM + "TIS", TPM + "CRB"]
WITH_SECRETS = [*WITH_MODELS, TPM + "SECRET_SECURITY_USER"]
VTPM = {"hw:tpm_version": "2.0"}


class Cloud(builders.Cloud):
    """A cloud whose conductors have the service version `version`, as a bridge would report."""

    def __init__(self, version, options=None, **traits_by_host):
        told = {"nova_conductor_version": version} if version else {}
        reports = (report(host, traits=each, **told) for host, each in traits_by_host.items())
        super().__init__(*reports, config={"scheduler": options or {}})

    def request(self, *args, **fields):
        return self.scheduler.engine.prefilter(super().request(*args, **fields), self.cache)


@pytest.mark.parametrize("is_told", [True, False], ids=["behind a bridge", "alone"])
@pytest.mark.parametrize(
    ("version", "traits"), [(61, YOGA), (67, YOGA), (68, WITH_MODELS), (72, WITH_SECRETS)]
)
@pytest.mark.parametrize("model", [{}, {"hw:tpm_model": "tpm-crb"}])
def test_a_vtpm_needs_only_the_traits_that_the_release_reports(version, traits, is_told, model):
    cloud = Cloud(is_told and version, able=traits, other=[])
    assert cloud.passing(extra_specs=VTPM | model) == ["able"]


def test_a_vtpm_boots_all_through_an_upgrade():
    cloud = Cloud(72, a=YOGA, b=YOGA)
    assert cloud.passing(extra_specs=VTPM) == ["a", "b"]

    cloud.report(report("a", traits=WITH_SECRETS, nova_conductor_version=72))
    assert cloud.passing(extra_specs=VTPM) == ["a"]


@pytest.mark.parametrize(
    ("specs", "last_to_ignore", "first_to_ask"),
    [
        ({"hw:ephemeral_encryption": "true"}, 61, 66),
        ({"hw:virtio_packed_ring": "true"}, 66, 67),
        ({"hw:maxphysaddr_mode": "emulate"}, 66, 67),
        ({"hw:sound_model": "virtio"}, 68, 70),
        (VTPM | {"hw:tpm_secret_security": "host"}, 70, 72),
    ],
)
def test_a_feature_needs_its_trait_once_the_controllers_know_it(
    specs, last_to_ignore, first_to_ask
):
    assert Cloud(last_to_ignore, a=WITH_MODELS).passing(extra_specs=specs) == ["a"]
    for version in first_to_ask, None:
        assert Cloud(version, a=WITH_MODELS).passing(extra_specs=specs) == []


@pytest.mark.parametrize(("version", "hosts"), [(66, ["a"]), (67, [])])
def test_an_export_that_gives_the_version_as_a_trait_is_understood(version, hosts):
    cloud = Cloud(None, a=[f"NOVA_VERSION_{version}"])
    assert cloud.passing(extra_specs={"hw:virtio_packed_ring": "true"}) == hosts


def test_a_trait_that_is_required_by_name_is_required_in_any_release():
    cloud, named = Cloud(61, a=YOGA), {f"trait:{TPM}TIS": "required"}
    assert cloud.passing(extra_specs=VTPM | named) == []
    assert cloud.passing(extra_specs=VTPM, image=named) == []


@pytest.mark.parametrize(("version", "hosts"), [(67, []), (68, ["a"])])
def test_a_trait_that_the_release_does_not_ask_for_opens_no_isolated_aggregate(version, hosts):
    cloud = Cloud(version, {"enable_isolated_aggregate_filtering": True}, a=WITH_MODELS)
    cloud.aggregate("kept", ["a"], **{f"trait:{TPM}TIS": "required"})
    assert cloud.passing(extra_specs=VTPM) == hosts
