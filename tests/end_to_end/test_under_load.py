import pytest

from tests.end_to_end.under_load import play

pytestmark = pytest.mark.thorough


def test_deploys_replacements_and_kills_fail_or_duplicate_no_request(project):
    outcome = play(project, deploys=2, replacements=1, kills=1, clients=2, pause=0.02)
    assert (outcome.failed, outcome.lost, outcome.duplicated, outcome.overlaps) == ([], 0, 0, 0)
    assert outcome.releases_seen == 3 and outcome.posts > 0
