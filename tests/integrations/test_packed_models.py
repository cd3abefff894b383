import pytest
import torch
import transformers

from datamod.errors import ConfigError
from datamod.integrations.packed_models import require_samples_apart

CPU = torch.device("cpu")
PRECISIONS = [torch.float32, torch.bfloat16, torch.float16]
SIZES = {
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def model_of(family, dtype, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


@pytest.fixture(params=["whole", "sharded"])
def model_of_either_kind(request):
    def make(*arguments, **settings):
        model = model_of(*arguments, **settings)
        if request.param == "sharded":
            next(model.parameters()).ds_id = 0  # as DeepSpeed marks a shard
            model.lm_head.register_full_backward_hook(lambda *_: pytest.fail("a backward pass"))
        return model

    return make


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_honest_model_is_accepted_and_left_as_it_was(family, dtype, model_of_either_kind):
    model = model_of_either_kind(family, dtype)
    with torch.inference_mode():
        require_samples_apart(model, CPU, family)
    assert model.training and all(weights.grad is None for weights in model.parameters())


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_a_convolution_across_samples_is_refused(dtype, model_of_either_kind):
    model = model_of_either_kind("lfm2", dtype, layer_types=["conv", "full_attention"])
    with pytest.raises(ConfigError, match="lfm2 lets the samples"):
        require_samples_apart(model.requires_grad_(False), CPU, "lfm2")


def test_a_leak_that_is_smaller_than_the_rounding_is_refused():
    model = model_of("llama", torch.bfloat16)
    model.model.norm.register_forward_hook(lambda _, __, out: out + 1e-12 * out.roll(1, 1))
    with pytest.raises(ConfigError):
        require_samples_apart(model, CPU, "llama")


def test_a_leak_through_the_ids_is_refused():
    model = model_of("llama", torch.float32)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: ids[0] ^ ids[0].roll(1, 1))
    with pytest.raises(ConfigError):
        require_samples_apart(model, CPU, "llama")


def test_the_step_that_follows_under_autocast_trains_every_weight():
    model, ids = model_of("llama", torch.float32), torch.tensor([[5, 6, 7]])
    with torch.autocast("cpu", torch.bfloat16):
        require_samples_apart(model, CPU, "llama")
        model(input_ids=ids, labels=ids).loss.backward()
    assert all(weights.grad is not None for weights in model.parameters())
