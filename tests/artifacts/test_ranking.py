import pytest

from rlx.artifacts.ranking import left_out_of, rank_of


@pytest.mark.parametrize("name", ["val/loss", "val/benchmark/a/loss", "val/env/a/accuracy", "val/margin", "train/loss"])
def test_episodes_do_not_bear_on_the_figures_of_written_answers(name):
    better = {name: 1.0, "val/failed_episodes": 1, "val/skipped_prompts": 1}
    assert rank_of(better, name, "min") > rank_of({name: 2.0}, name, "min")
    assert left_out_of(better, name) == ""


@pytest.mark.parametrize("count", ["val/failed_episodes", "val/skipped_prompts"])
@pytest.mark.parametrize("name", ["val/reward/accuracy", "val/pass@8", "val/benchmark/a/cons@4", "val/length"])
def test_leaving_answers_out_does_not_win(name, count):
    assert rank_of({name: 0.9, count: 1}, name, "max") < rank_of({name: 0.5}, name, "max")


def test_skipped_prompts_rank_by_the_floor_and_count_in_their_own_environment():
    row = {"val/reward": 1.0, "val/reward_floor": 0.5, "val/skipped_prompts": 2, "val/env/a/failed_episodes": 0}
    low, high = (rank_of({"val/reward": value}, "val/reward", "max") for value in (0.4, 0.6))
    assert low < rank_of(row, "val/reward", "max") < high
    assert (left_out_of(row, "val/reward"), left_out_of(row, "val/env/a/reward")) == ("2 skipped prompts", "")
