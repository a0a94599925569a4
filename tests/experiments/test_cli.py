import sys

import pytest
from matplotlib.image import imread

from sb3_td3x import TD3X
from sb3_td3x.experiments.cli import main


@pytest.mark.filterwarnings("ignore:rich is experimental")
def test_demo_writes_a_model_and_a_curve(tmp_path, capsys):
    main(["demo", "--folder", str(tmp_path), "--episodes", "6"])
    assert "Return over 20 new episodes" in capsys.readouterr().out
    assert TD3X.load(tmp_path / "model.zip")._n_updates == 200
    assert imread(tmp_path / "learning_curve.png").std() > 0


def test_missing_extra_is_one_line(monkeypatch):
    monkeypatch.delitem(sys.modules, "sb3_td3x.experiments.study.run", raising=False)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(SystemExit, match=r"^distributed is not installed. Run: pip install 'sb3-td3x\[study\]'$"):
        main(["study", "mine.yml"])
