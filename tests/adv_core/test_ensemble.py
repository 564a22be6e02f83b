import pytest

from adv_core import UserError, load_ensemble


def test_a_run_of_another_task_is_refused_by_name(trained, quick_run):
    with pytest.raises(UserError, match=f"{quick_run.workdir} holds .* An ensemble has one task"):
        load_ensemble([trained.workdir, quick_run.workdir])
    with pytest.raises(UserError, match=f"{quick_run.workdir} holds .* forms no ensemble"):
        load_ensemble([quick_run.workdir, trained.workdir])
    with pytest.raises(UserError, match="at least one"):
        load_ensemble([])
