"""The real engine through deploys and rollbacks. Then faults are planted in it, to be caught."""

import pytest

from durafold.core import notices
from durafold.core.first_defaults import FirstDefaults
from durafold.log import fold, instances
from durafold.log.table import opening
from durafold.runtime import upkeep
from durafold.runtime.commit import matching
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.folder_ledger import FolderLedger
from durafold.runtime.commit.ranks import Ranks
from durafold.testing import Counterexample, check, explore, simulate
from durafold.testing.rules import rules_for
from tests.model import upgrade_workload as u

pytestmark = pytest.mark.thorough

every_edit = pytest.mark.parametrize("edit", u.EDITS)
both_ways = pytest.mark.parametrize("how", [explore, simulate])


@every_edit
def test_every_order_of_a_deploy_keeps_the_engines_promises(edit):
    commands = 2 if edit in ("a step removed", "a typo in two effects") else 3  # They are large.
    assert explore(u.model(edit), commands=commands, faults=1, pauses=0).states > 100


@pytest.mark.parametrize("edit", ["a step in front", "a typo and a step in front"])
def test_an_order_that_is_cancelled_and_placed_again_never_gets_the_first_ones_key(edit):
    assert explore(u.model(edit), commands=4, faults=0).complete


@pytest.mark.parametrize("edit", ["a step in front", "a typo", "a renamed effect", "a new event"])
def test_nobody_is_charged_twice_in_two_rollbacks(edit):
    assert explore(u.counting(edit), commands=2, faults=1, rollbacks=2).complete


@every_edit
def test_real_engines_keep_their_promises_through_deploys_and_crashes(edit):
    assert simulate(u.model(edit, keys=["a", "b"]), histories=12, steps=40).histories == 12


def test_hypothesis_plays_every_rule_of_a_deploy():
    model = u.counting("a typo")
    assert set(check(model, histories=30).steps) >= set(rules_for(model)) - set(
        rules_for(u.Model([u.plain], commands=()))
    )


@pytest.fixture
def caught(tmp_path):
    def run(model, problem, how=simulate, seed=0):
        options = {"faults": 1} if how is explore else {"histories": 500, "steps": 30, "seed": seed}
        with pytest.raises(Counterexample) as raised:
            how(model, save_to=tmp_path, **options)
        assert problem in raised.value.problem, raised.value
        return raised.value

    return run


@both_ways
def test_an_effect_that_old_codes_commands_restart_under_new_keys_is_caught(
    monkeypatch, caught, how
):
    def close_what_is_not_wanted(before, after, owed):
        return [], [key for key in owed if key not in after.values()]

    monkeypatch.setattr(matching, "ended_by", close_what_is_not_wanted)
    caught(u.counting("a step beside"), "it would run under two keys", how, seed=9)


@both_ways
def test_keys_that_are_swapped_after_a_typo_is_fixed_are_caught(monkeypatch, caught, how):
    match = matching._match

    def guess(code, effects, stored):
        keys = match(code, effects, stored)
        left = [key for key in stored if key not in keys.values()]
        return keys | dict(zip([it for it in effects if it not in keys], left[::-1], strict=False))

    monkeypatch.setattr(matching, "_match", guess)
    caught(u.counting("a typo in two effects"), "under the key of another effect", how)


@both_ways
def test_a_changed_effect_that_simply_gets_a_new_key_is_caught(monkeypatch, caught, how):
    monkeypatch.setattr(matching, "_doubt", lambda *arguments, **options: None)
    caught(u.model("a typo"), "no operator has said: it would run under two keys", how)


@both_ways
def test_an_old_worker_that_skips_a_new_step_is_caught(monkeypatch, caught, how):
    follow = instances._follow_upgrade

    def follow_without_taking_charge(instance, owed, upgrade):
        follow(instance, owed, upgrade)
        instance.revision = 1

    monkeypatch.setattr(instances, "_follow_upgrade", follow_without_taking_charge)
    found = caught(u.counting("a step in front"), "is live", how, seed=7)
    assert "old code" in found.problem


def test_an_old_engine_that_does_not_see_that_new_code_is_open_is_caught(monkeypatch, caught):
    monkeypatch.setattr(Ranks, "look", lambda self: None)
    caught(u.counting("a step beside"), "old code took order 'a' from new code, which is live")


def test_a_corrected_evolve_that_is_served_a_stale_edition_is_caught(monkeypatch, caught):
    monkeypatch.setattr(opening, "edition_of", lambda *arguments: "any")
    caught(u.counting("a corrected evolve"), "of its events")


def test_a_compaction_by_old_code_that_changes_a_state_is_caught(monkeypatch, caught):
    monkeypatch.setattr(upkeep, "_require_the_lead", lambda batch, machines: None)
    caught(u.counting("a corrected evolve"), "a compaction by old code changed order 'a'")


def test_an_open_engine_that_ignores_other_codes_base_is_caught(monkeypatch, caught):
    monkeypatch.setattr(FolderLedger, "_follow_the_base", lambda self: None)
    caught(u.counting("a corrected evolve"), "a restart would change it", seed=30)


@both_ways
def test_an_added_field_that_locks_old_code_out_is_caught(monkeypatch, caught, how):
    monkeypatch.setattr(FirstDefaults, "is_spare", lambda *arguments: False)
    caught(u.counting("a field added to an event"), "though it has room for all that", how)


def test_an_event_that_stops_every_old_engine_is_caught(monkeypatch, caught):
    def stop(self, instance, entry, error, was_read):
        raise error

    monkeypatch.setattr(fold.Fold, "_strand", stop)
    caught(u.counting("a new event"), "Gifted")


@both_ways
def test_an_effect_that_comes_back_and_is_not_uncertain_is_caught(monkeypatch, caught, how):
    carry_out = Batch._carry_out

    def as_if_new(self, code, name, draft, plan, *rest):
        keys, fresh = carry_out(self, code, name, draft, plan, *rest)
        for effect, key in plan.back.items():
            fresh[key] = self._claims.for_commit(name, key, effect, 1)
        return keys, fresh

    monkeypatch.setattr(Batch, "_carry_out", as_if_new)
    caught(u.counting("a step in front"), "not marked uncertain, though it has run before", how)


@both_ways
def test_an_instance_that_is_stranded_without_cause_is_caught(monkeypatch, caught, how):
    monkeypatch.setattr(matching, "_identities", lambda codec, cls, data: [])
    caught(u.counting("a field added to an effect"), "has no cause to doubt its effects", how)


def test_an_instance_that_rolling_forward_does_not_free_is_caught(monkeypatch, caught):
    notify = Batch._notify

    def never_free(self, name, notice, cause):
        if not isinstance(notice, notices.InstanceFreed):
            notify(self, name, notice, cause)

    monkeypatch.setattr(Batch, "_notify", never_free)
    caught(u.counting("a new event"), "stranded", explore)


def test_old_code_that_never_leads_again_is_caught(monkeypatch, caught):
    look = Ranks.look

    def look_without_forgetting(self):
        behind = self.behind
        look(self)
        self.behind |= behind

    monkeypatch.setattr(Ranks, "look", look_without_forgetting)
    caught(u.counting("a step beside"), "a rollback does not serve all that it can", seed=7)
