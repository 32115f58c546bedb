"""What `doctor` and `up` say of cgroups and their limits."""

from typing import Any

from durafold_projections.terminal import plain

_SOURCES = {"config": "cgroup_root", "systemd": "systemd"}


def doctor_lines(report: dict[str, Any]) -> list[str]:
    asked = "running" if report["running"] else "not running; this is what `up` would find here"
    facts = [("supervisor", asked), ("kernel", report["kernel"])]
    if subtree := report["subtree"]:
        facts += [
            ("containment", "cgroup: a stop ends every descendant"),
            ("subtree", f"{subtree['path']}, handed over by {_SOURCES[subtree['source']]}"),
            ("controllers", " ".join(subtree["controllers"]) or "none, so no limit can be set"),
        ]
    else:
        facts += [
            ("containment", "tracking: a descendant can escape a stop, and tiers are not enforced"),
            ("because", report["detail"]),
        ]
    lines = [f"{label:<12} {text}" for label, text in facts]
    if rows := report["processes"]:
        table = [("NAME", "WANTS", "NOW", "NEXT SPAWN")]
        table += [(it["name"], it["wanted"], it["now"] or "-", _next(it, report)) for it in rows]
        width = max(len(row[0]) for row in table)
        lines += ["", *(f"{a:<{width}}  {b:<11}  {c:<8}  {d}" for a, b, c, d in table)]
    return [plain(line) for line in lines]


def unenforced_lines(report: dict[str, Any]) -> list[str]:
    """For `up`: a tier that does nothing should not pass in silence."""
    names: dict[str, list[str]] = {}
    for row in report["processes"]:
        if row["limits"] and row["detail"] and not row["code"]:
            names.setdefault(row["detail"], []).append(row["name"])
    lines = []
    for why, some in names.items():
        others = f" and {len(some) - 1} more" if len(some) > 1 else ""
        lines.append(plain(f"the tier of {some[0]}{others} is not fully enforced: {why}"))
    return lines


def _next(row: dict[str, Any], report: dict[str, Any]) -> str:
    outcome = f"refused ({row['code']})" if row["code"] else str(row["next"])
    return outcome if row["detail"] in (None, report["detail"]) else f"{outcome}: {row['detail']}"
