"""The command runs a Python recipe's file once."""


def test_python_recipe_is_executed_once(cli, tmp_path):
    script = "from polytrain.families.classification import Digits as recipe\nprint('executed')\n"
    (tmp_path / "once.py").write_text(script)
    assert cli("train", "once.py", "steps=1", "--out", "run").out.count("executed") == 1
