import sys

from dbos import DBOS, SetWorkflowID


@DBOS.step()
def add(total: int, amount: int) -> int:
    return total + amount


@DBOS.workflow()
def job(total: int) -> int:
    for amount in range(10):
        total = add(total, amount)
    handles = [DBOS.enqueue_workflow("adding", add, total, amount) for amount in range(50)]
    return sum(handle.get_result() for handle in handles)


DBOS(config={"name": "job", "system_database_url": f"sqlite:///{sys.argv[1]}"})
DBOS.launch()
DBOS.register_queue("adding")
with SetWorkflowID("first"):
    print(job(0))
