from durafold import Reader
from durafold.supervisor.owner.model import KEY, AwaitProcesses, NoteProcessesStopped
from durafold.supervisor.owner.reactions import reactions
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process

RUNNING = v.Process(run=v.Run(v.Generation(1, "id"), "spec"))


class Processes(Reader):
    def __init__(self, count):
        super().__init__("owner", KEY)
        self.by_key, self.searches = {f"web#{n}": RUNNING for n in range(count)}, 0

    def get(self, machine, key):
        return self.by_key.get(key) if machine is process else None

    def states(self, machine):
        self.searches += machine is process
        return self.by_key if machine is process else {}


def test_down_does_not_search_all_processes_each_time_that_one_ends():
    reader, [reaction] = Processes(500), reactions()
    for key in reader.by_key:
        assert reaction.function(AwaitProcesses(1), reader) is None
        reader.by_key[key] = v.Process()
    assert reaction.function(AwaitProcesses(1), reader) == NoteProcessesStopped(1)
    assert reader.searches == 2


def test_down_still_waits_for_a_process_that_outlasts_the_one_that_it_looked_at():
    reader, [reaction] = Processes(3), reactions()
    for key in reversed(reader.by_key):
        assert reaction.function(AwaitProcesses(1), reader) is None
        reader.by_key[key] = v.Process()
    assert reaction.function(AwaitProcesses(1), reader) == NoteProcessesStopped(1)
