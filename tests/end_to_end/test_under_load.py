from tests.end_to_end.under_load import play


def test_deploys_replacements_and_kills_fail_or_duplicate_no_request(project):
    outcome = play(project, deploys=3, replacements=1, kills=1, clients=2, pause=0.005)
    assert (outcome.failed, outcome.lost, outcome.duplicated, outcome.overlaps) == ([], 0, 0, 0)
    assert outcome.releases_seen == 4 and outcome.posts > 0
