"""The words for each built-in machine. Only the command imports them."""

from typing import Any

from durafold import Machine
from durafold.kits.box.model import box
from durafold.kits.box.registry import registry
from durafold.kits.box.words import BoxWords, RegistryWords
from durafold.kits.cleanup.model import cleanup
from durafold.kits.cleanup.words import CleanupWords
from durafold.kits.session.model import session
from durafold.kits.session.words import SessionWords
from durafold.supervisor.alert.model import alert
from durafold.supervisor.alert.words import AlertWords
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.words import InstanceWords
from durafold.supervisor.job.model import workspace
from durafold.supervisor.job.words import WorkspaceWords
from durafold.supervisor.output.model import output
from durafold.supervisor.output.words import OutputWords
from durafold.supervisor.owner.model import owner
from durafold.supervisor.owner.words import OwnerWords
from durafold.supervisor.process.model import process
from durafold.supervisor.process.words import ProcessWords
from durafold.supervisor.proxy.model import proxy
from durafold.supervisor.proxy.words import ProxyWords
from durafold.supervisor.release.model import release
from durafold.supervisor.release.words import ReleaseWords
from durafold.supervisor.restart.model import restart
from durafold.supervisor.restart.words import RestartWords
from durafold.supervisor.schedule.model import schedule
from durafold.supervisor.schedule.words import ScheduleWords
from durafold.words.base import Words

WORDS: dict[Machine[Any, Any, Any], Words] = {
    alert: AlertWords(),
    box: BoxWords(),
    cleanup: CleanupWords(),
    instance: InstanceWords(),
    output: OutputWords(),
    owner: OwnerWords(),
    process: ProcessWords(),
    proxy: ProxyWords(),
    registry: RegistryWords(),
    release: ReleaseWords(),
    restart: RestartWords(),
    schedule: ScheduleWords(),
    session: SessionWords(),
    workspace: WorkspaceWords(),
}


def words_for(machine: Machine[Any, Any, Any] | None) -> Words:
    """The plain ones for a user's machine, and for one whose code was not given."""
    return WORDS[machine] if machine in WORDS else Words()
