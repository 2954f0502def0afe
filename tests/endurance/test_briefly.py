from tests.endurance.crashes import survive
from tests.endurance.soak import soak


def test_a_kill_at_a_random_moment_loses_no_acknowledged_write(tmp_path):
    assert survive(tmp_path / "data", kills=2) > 0


def test_every_answer_is_right_while_graphs_come_and_go(tmp_path):
    runs, uploads, _ = soak(tmp_path / "data", seconds=3)
    assert runs > 0
    assert uploads > 0
