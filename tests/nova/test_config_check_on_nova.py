"""`config check` is silent on a nova.conf that sets every option that Nova has."""

import nova.conf.opts

from scheduler_worker.cmd.config_check import _OptionChecker
from tests.support.builders import load_conf


def test_no_option_of_nova_is_taken_for_a_mistake():
    checker = _OptionChecker(load_conf(), plugins_are_loaded=True)
    options = {
        (getattr(group, "name", group), option.dest)
        for group, options in nova.conf.opts.list_opts()
        for option in options
    }
    assert len(options) > 500
    assert {option: problem for option in options if (problem := checker.check_name(*option))} == {}
