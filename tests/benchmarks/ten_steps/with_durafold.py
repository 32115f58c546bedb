import sys

from durafold import Attempt
from durafold.blocking import open_engine
from durafold.flows import Run, flow, step


@step
def add(attempt: Attempt, total: int, amount: int) -> int:
    return total + amount


@flow
async def job(run: Run, total: int) -> int:
    for amount in range(10):
        total = await add(total, amount)
    return sum(await run.all([add(total, amount) for amount in range(50)]))


with open_engine(sys.argv[1], [job], handlers=[add]) as engine:
    engine.send(job, "first", job.start(0))
    print(engine.wait(job, "first", lambda state: state.done).result)
