"""A new command or call of the client must not escape the benchmark `every_command`."""

from benchmarks.cases import CASES, WITHOUT_A_CASE, name_of, subjects


def test_each_command_and_call_has_either_a_case_or_a_reason_for_having_none():
    timed = {case.subject for case in CASES}

    assert sorted([*timed, *WITHOUT_A_CASE]) == sorted(subjects())


def test_no_two_cases_have_the_same_name():
    assert len(set(map(name_of, CASES))) == len(CASES)
