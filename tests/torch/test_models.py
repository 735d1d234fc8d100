"""Whole models, with no option given."""

import copy

import peft
import pytest
import spanstep
import torch
import transformers as hf
from torch import nn

MUON, ADAMW = spanstep.Muon(), spanstep.AdamW()
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def gpt2():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(
            vocab_size=50,
            n_positions=32,
            n_embd=16,
            n_layer=2,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
            **dropouts,
        )
    )


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def resnet():
    return hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    )


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=3, **SIZES))


def gpt_oss():
    return hf.GptOssForCausalLM(
        hf.GptOssConfig(num_local_experts=3, num_experts_per_tok=2, head_dim=4, **SIZES)
    )


def lora():
    config = peft.LoraConfig(
        r=4, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    return peft.get_peft_model(gpt2(), config)


def backward(model):
    torch.manual_seed(1)
    if isinstance(model, hf.ResNetForImageClassification):
        return model(torch.randn(4, 3, 32, 32), labels=torch.arange(4)).loss.backward()
    return model(tokens := torch.randint(50, (4, 16)), labels=tokens).loss.backward()


def with_partner(model, **options):
    return spanstep.torch.Optimizer(model, MUON, partner=ADAMW, **options)


def under_muon(model):
    return [
        row.split()[0] for row in with_partner(model).describe().splitlines() if " muon " in row
    ]


def as_matrices(make, name, tensor):
    """[out, in], or a stack of those; or None for what takes the partner."""
    if tensor.dim() < 2 or any(
        word in name
        for word in (
            "wte",
            "wpe",
            "embed_tokens",
            "lm_head",
            "classifier",
            "bias",
            ".gate.",
            "router",
        )
    ):
        return None
    if "experts" in name:
        return tensor.mT if make is gpt_oss else tensor
    return tensor.T if make is gpt2 else tensor.flatten(1)


@pytest.mark.parametrize("make", [gpt2, llama, resnet, mixtral, gpt_oss, lora])
def test_each_first_step_is_that_of_the_parameters_matrices(make):
    model = make()
    before, opt = copy.deepcopy(model.state_dict()), with_partner(model)
    backward(model)
    opt.step()
    for name, param in model.named_parameters():
        if param.grad is None:
            assert param.equal(before[name]) and param not in opt.state
            continue
        tensors = before[name], param.grad, param.detach()
        is_hidden = as_matrices(make, name, param) is not None
        weights, gradient, got = (
            as_matrices(make, name, x) if is_hidden else x.flatten() for x in tensors
        )
        plain, expected = spanstep.Optimizer(), weights.contiguous().clone()
        axes = {"stack": 0, "fan_out": 1} if expected.dim() == 3 else {}
        plain.add(
            plain.add_group(MUON if is_hidden else ADAMW),
            name,
            expected,
            gradient.contiguous(),
            **axes,
        )
        plain.step()
        assert (got - expected).norm() <= 1e-3 * (expected - weights).norm(), name


def test_the_output_layer_is_the_last_unless_that_ends_a_block():
    perceptron = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    assert under_muon(perceptron) == ["0.weight", "1.weight"]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    assert len(under_muon(encoder)) == 8
    assert len(under_muon(llama().model)) == 14


def test_what_cannot_be_placed_takes_the_partner_and_is_shown():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(8, 8),
            "tied": nn.Linear(8, 8),
            "rnn": nn.GRU(8, 8),
            "thin": nn.Linear(8, 1),
            "up": nn.ConvTranspose2d(4, 6, 3),
            "head": nn.Linear(8, 8),
        }
    )
    model.tied.weight = model.table.weight
    model.up.requires_grad_(False)
    opt = with_partner(model)
    rows = {row.split()[0]: " ".join(row.split()[1:]) for row in opt.describe().splitlines()}
    assert rows["up.weight"] == "[4, 6, 3, 3] muon [6, 36] frozen" and under_muon(model) == [
        "up.weight"
    ]
    assert rows["rnn.weight_ih_l0"] == "[24, 8] adamw [24, 8] 0"
    model.up.requires_grad_(True)
    model.up(torch.ones(4, 3, 3)).sum().backward()
    opt.step()
    assert opt.last_report.stepped == 2
    with pytest.raises(ValueError, match="cannot take .table.weight.; give partner="):
        spanstep.torch.Optimizer(model, MUON)
    with pytest.raises(ValueError, match="needs the model itself"):
        with_partner(model.parameters())


def test_compiled_and_distributed_models_step_as_plain_ones(tmp_path):
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1
    )
    try:
        plain, inner = gpt2(), gpt2()
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(inner), backend="eager")
        assert with_partner(wrapped).describe() == with_partner(plain).describe()
        for model in plain, wrapped:
            opt = with_partner(model)
            backward(model)
            opt.step()
        torch.testing.assert_close(inner.state_dict(), plain.state_dict())
    finally:
        torch.distributed.destroy_process_group()
