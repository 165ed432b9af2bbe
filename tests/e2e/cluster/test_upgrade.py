"""A stage that the last release began on pods is finished by today's code."""

from tests.contract.released.upgrading import ONE_AT_A_TIME, upgraded


def test_the_old_pod_is_taken_over_and_new_ones_run_the_old_worker(lab, node, last_release):
    (folder := lab.shared / "upgrade").mkdir()
    backend = lab.kubernetes(store=folder / "store", capacity=ONE_AT_A_TIME)
    with upgraded(last_release, "in_flight", backend, folder) as old:
        stage = old.work().start()
        old.open_gate()
        assert list(stage.wait().collect()) == old.scores()
        assert [task.outcomes for task in stage.tasks] == [[("success", "")]] * 4
        assert old.begun() == old.run_by_old_worker() == list(range(8))
        lab.wait_for_no_pods(installation=old.rig.installation)
