"""Fleet files: tables of hosts, other tools' exports, and reports that list their instances."""

import pytest

from scheduler_worker.cmd.manage.inputs.fleets import read_fleet


@pytest.fixture
def reports(tmp_path):
    def read(text):
        (tmp_path / "fleet").write_text(text)
        return [node.report for node in read_fleet(str(tmp_path / "fleet")).nodes]

    return read


def test_a_host_of_a_table_is_known_to_be_empty_only_if_it_says_that_nothing_is_used(reports):
    table = "host,ram,vcpus_used,memory_mb_used\nbusy,8192,0,4096\nidle,8192,0,0\nsilent,8192,,\n"
    assert [report.instances for report in reports(table)] == [None, {}, None]
