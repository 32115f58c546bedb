import os

from durafold.jobs import MACHINES, Entry
from durafold.os import workspace
from durafold.supervisor.job import files
from tests.supervisor.job.site import refused

TREE = ["a.txt", "a/b/c.log", "a/b.log", "a/z.txt", "a-b", "B.log", "é"]
EVERY = sorted([*TREE, "a", "a/b"])


def test_an_entry_has_its_name_its_kind_its_path_from_the_scope_and_its_key(site):
    site.plant(*TREE)
    assert site.list("a").entries == (
        Entry("b", "directory", "a/b", "a/b"),
        Entry("b.log", "file", "a/b.log", "a/b.log"),
        Entry("z.txt", "file", "a/z.txt", "a/z.txt"),
    )


def test_a_files_key_is_the_same_in_every_listing_and_reaches_the_file(site):
    site.plant(*TREE)
    listings = [site.list(it, recursive=True) for it in (".", "a", "./a/", "a/b")]
    keys = [it.key for listing in listings for it in listing.entries if it.name == "c.log"]
    assert keys == ["a/b/c.log"] * 4
    assert site.read(keys[0]).target == "a/b/c.log"


def test_a_listing_is_sorted_and_flat_or_recursive(site):
    site.plant(*TREE)
    assert site.paths() == ["B.log", "a", "a-b", "a.txt", "é"]
    assert site.paths(recursive=True) == EVERY


def test_a_filter_matches_names_at_any_depth(site):
    site.plant(*TREE)
    assert site.paths(recursive=True, filter="*.log") == ["B.log", "a/b.log", "a/b/c.log"]
    assert site.paths(filter="*.log") == ["B.log"]


def test_a_bounded_listing_says_so_and_can_be_continued(site):
    site.plant(*TREE)
    for limit in (1, 2, 4, len(EVERY)):
        pages = [site.list(recursive=True, limit=limit)]
        while pages[-1].truncated:
            assert len(pages[-1].entries) == limit
            pages.append(site.list(recursive=True, limit=limit, after=pages[-1].entries[-1].path))
        assert [entry.path for page in pages for entry in page.entries] == EVERY
        assert pages[-1].entries


def test_a_symlink_is_listed_but_not_entered_and_a_draft_is_left_out(site):
    site.plant(".durafold-123", ".hidden")
    (site.games / "f").touch()
    (site.folder / "link").symlink_to(site.games)
    os.mkfifo(site.folder / "pipe")
    assert [(it.path, it.kind) for it in site.list(recursive=True).entries] == [
        (".hidden", "file"),
        ("link", "symlink"),
        ("pipe", "other"),
    ]


def test_a_listing_names_the_folders_that_it_may_not_read(site, monkeypatch):
    def enter(parent, name, enter=workspace.enter):
        if name == "b":  # Modes would not stop root.
            raise PermissionError(name)
        return enter(parent, name)

    site.plant(*TREE)
    assert site.list(recursive=True).unreadable is None
    monkeypatch.setattr(workspace, "enter", enter)
    result = site.list(recursive=True, filter="*.log")
    assert ([it.path for it in result.entries], result.unreadable) == (
        ["B.log", "a/b.log"],
        ("a/b",),
    )


def test_a_new_workspace_is_empty_and_looking_changes_nothing(site):
    assert (site.list().entries, site.list().truncated) == ((), False)
    assert not site.root.exists()
    site.plant("f")
    assert site.read("f").version == 0
    assert not any(site.engine.states(machine) for machine in MACHINES)


def test_a_tree_too_deep_or_too_wide_is_refused_and_no_descriptor_leaks(site, monkeypatch):
    site.plant("d/" * 66 + "f")

    def open_in_the_root():
        paths = (os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd"))
        return [it for it in paths if it.startswith(str(site.root))]

    with refused("file_list_too_large"):
        site.list(recursive=True)
    assert site.list(recursive=True, limit=20).truncated
    monkeypatch.setattr(files, "MOST_VISITED", 10)
    with refused("file_list_too_large"):
        site.list(recursive=True, filter="nothing")
    assert open_in_the_root() == []
