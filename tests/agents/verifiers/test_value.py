import pytest
import safetensors.torch
import torch
from agents.tiny_model import save_tiny_model, tiny_model, tiny_tokenizer

from repairgym import InputError
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.models import VALUE_HEAD
from repairgym.agents.specs import load_policy
from repairgym.inference.verifiers.interface import Candidate, run_verifier
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.inference.verifiers.value import ValueHead

MESSAGES = [
    {"role": "user", "content": "issue"},
    {"role": "assistant", "content": "look"},
    {"role": "user", "content": "output"},
]
WEIGHT = torch.linspace(-0.1, 0.1, 32)[None]


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path / "value")
    ValueHead(WEIGHT, torch.tensor([0.2]), "logit").write(tmp_path / "value")
    return tmp_path / "value"


@torch.no_grad()
def test_a_step_is_read_with_its_output_and_a_finished_episode_up_to_its_last_reply(folder):
    candidates = [Candidate("", messages=MESSAGES, finished=x) for x in (False, True)]
    result = run_verifier(load_verifier(f"value:{folder.parent}"), None, [*candidates, Candidate("+a")])
    tokenizer, tokens = tiny_tokenizer(), 0
    for score, read in zip(result.scores, (MESSAGES, MESSAGES[:2]), strict=False):
        ids = tokenizer.encode(
            tokenizer.apply_chat_template(read, tokenize=False, add_generation_prompt=True)
        )
        hidden = tiny_model().model(torch.tensor([ids])).last_hidden_state[0, -1]
        assert score == pytest.approx((hidden @ WEIGHT[0] + 0.2).sigmoid().item(), abs=1e-5)
        tokens += len(ids)
    assert result.prompt_tokens == tokens
    assert "this patch has none" in result.reasons[2]


def test_a_folder_that_is_not_what_it_is_given_as_is_refused(folder):
    with pytest.raises(InputError, match="is a value model"):
        load_policy(f"hf:{folder}", (), EpisodeConfig())
    safetensors.torch.save_file({"weight": WEIGHT}, folder / VALUE_HEAD, {"repairgym_format": "2"})
    with pytest.raises(InputError, match="Upgrade repairgym"):
        load_verifier(f"value:{folder}")
    (folder / VALUE_HEAD).write_bytes(b"cut")
    with pytest.raises(InputError, match="cannot be read"):
        load_verifier(f"value:{folder}")
    (folder / VALUE_HEAD).unlink()
    with pytest.raises(InputError, match="holds no value model"):
        load_verifier(f"value:{folder}")
