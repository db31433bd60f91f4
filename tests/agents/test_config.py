from dataclasses import make_dataclass

import pytest

from repairgym.agents.config import RolloutConfig
from repairgym.errors import InputError
from repairgym.sandbox.protocol import Limits


def test_keywords_override_the_file_unless_they_are_none(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text("samples = 3\nworkers = 2\n[reward]\nresolved = 1\n[limits]\nmemory_mb = 512\n")
    config = RolloutConfig.load(path, samples=None, workers=8)
    assert (config.samples, config.workers) == (3, 8)
    assert config.env_arguments() == {"reward": {"resolved": 1}, "limits": Limits(memory_mb=512)}
    assert RolloutConfig.load(config, seed=1) == config.model_copy(update={"seed": 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature = 1", "config.toml: `temprature` is not a setting. Did you mean `temperature`"),
        ("[zzz]", "The settings are: env, "),
        (
            "steps = 1\nlora_rank = 8",
            r"toml: `steps`, `lora_rank` are not settings of this command\. [^.]+\.$",
        ),
        ("samples = 0", "`samples` is 0: it should be greater than or equal to 1"),
        ("temperature = nan", "finite"),
        ("[limits]\nram = 1", "there is no limit `ram`"),
        ("[limits]\nmemory_mb = 1", "Limits.memory_mb is 1"),
        ('base_url = "localhost:8000"', "give an address such as http://"),
        ("[extra_body]\nmax_tokens = 5", "remove `max_tokens` and set `max_new_tokens`"),
        (
            "[extra_body]\ntop_p = 0.9\nsamples = 8",
            r"`samples` is a setting, so move it above \[extra_body\]",
        ),
        ("max_steps = true", "`max_steps` is True: it should be a number"),
        ("samples = true", "`samples` is True: it should be a number"),
        ("[limits]\ntest_timeout = true", "each limit should be a number"),
        ("samples: 3", "not valid TOML"),
        (None, "No such file"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, text, message):
    if text:
        (tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        RolloutConfig.load(tmp_path / "config.toml")


def test_functions_are_saved_by_name():
    described = RolloutConfig(reward=abs, toolset=["bash", len], limits=Limits()).describe()
    assert described["reward"] == "python:builtins:abs"
    assert described["toolset"] == ["bash", "python:builtins:len"]
    assert described["limits"]["memory_mb"] == Limits().memory_mb


def test_no_secret_is_saved():
    judge = make_dataclass("Judge", ["key"], namespace={"__call__": abs})("sesame")
    body = {"api_key": "sesame", "sources": [{"auth": {"key": "sesame"}}], "top_k": 5, "stop": ["key"]}
    described = RolloutConfig(reward=judge, toolset=[judge], extra_body=body).describe()
    assert "sesame" not in str(described)
    assert described["extra_body"].items() >= {"api_key": "[hidden]", "top_k": 5}.items()
    assert described["extra_body"]["stop"] == ["key"]
