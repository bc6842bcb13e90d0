"""What the command line says about its own options."""

import pytest

from narrowbench.matrix.cli import main


@pytest.mark.parametrize("command", ["advise", "tune", "layers", "run"])
@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (["--tp", "8"], "No such option: --tp. Here it is --tp-sizes N."),
        (["--tensor-parallel-size=8"], "--tensor-parallel-size. Here it is --tp-sizes N."),
        (["--enable-expert-parallel"], "--enable-expert-parallel. Here it is --ep-sizes N."),
    ],
)
def test_an_engines_name_for_an_option_leads_to_ours(command, typed, message, capsys):
    assert main([command, "DeepSeek-V3", *typed]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["advise", "tune", "profile", "run", "reproduce"])
def test_help_offers_several_gpus_only_where_they_are_used(command, capsys):
    assert main([command, "--help"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert ("Several with commas, or all" in said) == (command in ("run", "reproduce"))


@pytest.mark.parametrize("command", ["advise", "tune", "layers"])
def test_naming_another_gpu_leads_to_estimate(command, capsys):
    assert main([command, "DeepSeek-V3", "--on", "h200"]) == 2
    assert "use `narrowbench estimate MODEL --on GPU`" in capsys.readouterr().err
