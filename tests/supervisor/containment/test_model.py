"""The verdict, over every combination of what it looks at."""

import itertools

from durafold.kits.cleanup.model import Lease, Resource, Scope
from durafold.supervisor.containment import model
from durafold.supervisor.containment.model import Needs, Obstacle, Subtree, judge

GROUP = (Resource(model.KIND, "/subtree/web", "7@realm"),)
SCOPES = {
    "vacant": Scope(),
    "own": Scope((Lease("this", GROUP),)),
    "taken": Scope((Lease("other", GROUP),)),
    "closing": Scope((Lease("other", GROUP, releasing=True),)),
    "closing own": Scope((Lease("this", GROUP, releasing=True, failures=8, error="busy"),)),
}
SUBTREES = {
    "sound": Subtree("/subtree", "config", ("memory",)),
    "bare": Subtree("/subtree", "config", ()),
    "full": Subtree("/subtree", "config", ("memory",), full=True),
    "none": Obstacle("no_delegation", "there is none"),
}


def verdicts(strict):
    needs = Needs(strict, {"memory.max": "1"})
    return {
        (scope, subtree, populated): judge(
            needs, SCOPES[scope], "this", SUBTREES[subtree], populated
        )
        for scope, subtree, populated in itertools.product(SCOPES, SUBTREES, (False, True))
    }


def test_strict_runs_in_a_group_with_all_its_limits_or_not_at_all():
    passed = {case: it for case, it in verdicts(strict=True).items() if it.outcome != "refused"}
    assert set(passed.values()) == {model.Verdict("cgroup")}
    assert set(passed) == {
        ("vacant", "sound", False),
        *itertools.product(["own"], ["sound", "full"], [False, True]),
    }


def test_best_effort_is_refused_only_where_it_could_double_a_process():
    for (scope, _, populated), verdict in verdicts(strict=False).items():
        if scope.startswith("closing"):
            assert verdict.code == "cleanup_pending"
        elif scope == "taken" or (scope == "vacant" and populated):
            assert verdict.code == "group_in_use"
        else:
            assert verdict.code is None


def test_a_best_effort_process_is_told_just_what_would_refuse_a_strict_one():
    easy = verdicts(strict=False)
    for case, strict in verdicts(strict=True).items():
        assert easy[case].obstacle == strict.obstacle


def test_no_refusal_shows_a_path():
    refusals = [it for strict in (False, True) for it in verdicts(strict).values() if it.code]
    assert {it.code for it in refusals} == {"strict_required", "cleanup_pending", "group_in_use"}
    assert not any("/subtree" in model.explain(it) for it in refusals)
