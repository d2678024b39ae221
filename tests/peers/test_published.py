"""We open what transformers saves and what the Hub holds, compute the same, and hand it back."""

import inspect
import textwrap

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import rustingbrain as rb
from rustingbrain.formats import published
from tests import llama_cpp
from tests.peers.test_transformers import assert_logits_and_gradients_agree, opened
from tests.tokenizer_toys import CHATML, INSTRUCTIONS, TEXT, THINKING, WITH_START, byte_level, sentencepiece, written
from tests.toys import SCRIPTS, batch

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = dict(vocab_size=480, hidden_size=64, intermediate_size=72, num_hidden_layers=2, num_attention_heads=4)
LLAMA_3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=500.0)
QWEN_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
MODELS = {
    "llama": ("llama", {}),
    "llama 3": (
        "llama",
        dict(rope_parameters=LLAMA_3 | {"original_max_position_embeddings": 64}, tie_word_embeddings=True),
    ),
    "mistral": ("mistral", dict(sliding_window=5, head_dim=24)),
    "qwen2": ("qwen2", dict(tie_word_embeddings=True)),
    "qwen2, window": ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=0)),
    "qwen3": ("qwen3", dict(head_dim=32)),
    "mixtral": ("mixtral", dict(num_local_experts=4)),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | dict(norm_topk_prob=True)),
    "qwen3_moe, sparse": ("qwen3_moe", QWEN_EXPERTS | dict(decoder_sparse_step=2)),
}
TALK = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": "And of Italy?"},
]
PROMPT = "The history of the printing press begins"
PROSE = inspect.getsource(textwrap)


def random_model(name, **more):
    family, fields = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SIZES, num_key_value_heads=2, **fields, **more)
    )
    for parameter in model.parameters():
        parameter.data.normal_(parameter.mean().item(), 0.15)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_their_folder_gives_their_logits_and_gradients(name, tmp_path):
    random_model(name).bfloat16().save_pretrained(tmp_path / "theirs", max_shard_size="50KB")
    assert (tmp_path / "theirs/model.safetensors.index.json").exists()
    theirs = opened(tmp_path / "theirs", dtype=torch.float32)
    assert_logits_and_gradients_agree(rb.load(tmp_path / "theirs", "cpu", "float32"), theirs, tmp_path / "after")


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_stacked(name, tmp_path):
    theirs, ids = random_model(name), batch(0)[0]
    theirs.save_pretrained(tmp_path, save_original_format=False)
    expected = theirs(torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(rb.load(tmp_path, "numpy", "float32").logits(ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_fields_that_are_left_out_get_their_defaults(family):
    sizes = SIZES | dict(num_attention_heads=32, num_local_experts=8, moe_intermediate_size=24)
    spelt_out = AutoConfig.for_model(family, **sizes).to_dict()
    ours, theirs = published.read_config(sizes | {"model_type": family}), published.read_config(spelt_out)
    for field in (
        "heads",
        "norm_eps",
        "rope_base",
        "max_seq_len",
        "tie_embeddings",
        "experts_per_token",
        "renormalises",
    ):
        assert getattr(ours, field) == getattr(theirs, field), field


def assert_same_text_handling(first, lm, second):
    """Between transformers on the published folder, us, and transformers on the folder that we saved."""
    before, after = AutoTokenizer.from_pretrained(first), AutoTokenizer.from_pretrained(second)
    for text in (TEXT, *SCRIPTS.values()):
        assert before(text).input_ids == lm.tokenizer.encode_prompt(text).tolist() == after(text).input_ids
    for ask in (True, False):
        theirs = [t.apply_chat_template(TALK, add_generation_prompt=ask)["input_ids"] for t in (before, after)]
        assert theirs == [lm.tokenizer.encode_chat(TALK, ask).tolist()] * 2
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "chat_template"):
        assert getattr(before, name) == getattr(after, name), name
    settings = GenerationConfig.from_pretrained(first), GenerationConfig.from_pretrained(second)
    assert settings[0].bos_token_id == settings[1].bos_token_id
    assert set(np.ravel(settings[1].eos_token_id)) == {*np.ravel(settings[0].eos_token_id), before.eos_token_id}


@pytest.mark.parametrize(
    ("name", "inner", "kind", "template"),
    [
        ("qwen2", byte_level, "Qwen2Tokenizer", CHATML),
        ("qwen3", byte_level, "Qwen2Tokenizer", THINKING),
        ("llama 3", lambda: byte_level("llama-bpe", start=True), "PreTrainedTokenizerFast", WITH_START),
        ("mistral", lambda: sentencepiece(legacy=False), "LlamaTokenizer", INSTRUCTIONS),
    ],
)
def test_saving_again_keeps_tokenizer_template_and_ends(name, inner, kind, template, tmp_path):
    raw = written(tmp_path / "raw", inner(), tokenizer_class=kind, chat_template=template)
    AutoTokenizer.from_pretrained(raw).save_pretrained(tmp_path / "theirs")
    theirs, ids = random_model(name, bos_token_id=3, eos_token_id=[4, 5]), torch.tensor(batch(0)[0])
    theirs.save_pretrained(tmp_path / "theirs")
    lm = rb.load(tmp_path / "theirs", "numpy", "float32")
    lm.save(tmp_path / "ours")
    again = opened(tmp_path / "ours")
    assert type(again) is type(theirs)
    assert torch.equal(again(ids).logits, theirs(ids).logits)
    assert_same_text_handling(tmp_path / "theirs", lm, tmp_path / "ours")


@pytest.fixture(scope="module")
def smol():
    return rb.load(BASE, "cpu", "float32")


@pytest.fixture(scope="module")
def continued():
    """The ids of a prompt and of 64 greedy tokens, and their logits, by transformers."""
    theirs = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(BASE)(PROMPT, return_tensors="pt")
    ids = theirs.generate(**prompt, max_new_tokens=64, do_sample=False)
    assert ids.shape[1] == prompt.input_ids.shape[1] + 64
    return ids.numpy(), theirs(ids).logits[0].detach().numpy()


def test_smollm2_logits_and_greedy_text(smol, continued):
    ids, expected = continued
    assert PROMPT + smol.generate(PROMPT, 64, temperature=0) == smol.tokenizer.decode(ids[0])
    errors = abs(smol.logits(ids)[0] - expected)
    relative = (np.linalg.norm(errors, axis=1) / np.linalg.norm(expected, axis=1)).max()
    print(f"first position {errors[0].max():.1e}, others {errors[1:].max():.1e}, relative in norm {relative:.1e}")
    assert errors[1:].max() <= 1e-4
    assert relative <= 1e-4


@pytest.mark.xfail(reason="float32 rounding alone moves the logits of transformers by more than this")
def test_smollm2_logits_at_the_first_position(smol, continued):
    ids, expected = continued
    np.testing.assert_allclose(smol.logits(ids)[0, 0], expected[0], atol=1e-4, rtol=0)


def test_smollm2_instruct_saves_again(tmp_path):
    lm = rb.load(INSTRUCT, "cpu")
    lm.save(tmp_path)
    assert_same_text_handling(INSTRUCT, lm, tmp_path)
    ids, is_assistant = lm.tokenizer.chat_example(TALK)
    assert lm.tokenizer.decode(ids[is_assistant]) == "Paris.<|im_end|>"
    before, after = opened(INSTRUCT, dtype=torch.float32).state_dict(), opened(tmp_path).state_dict()
    assert all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("kind", ["q8_0", "f16"])
def test_llama_cpp_runs_smollm2(kind, smol, tmp_path):
    smol.export(file := tmp_path / "smol.gguf", kind)
    text = PROSE + "".join(SCRIPTS.values())
    assert llama_cpp.tokenize(file, text) == smol.tokenizer.encode_prompt(text).tolist()
    theirs, ours = llama_cpp.perplexity(file, PROSE, 512, 4), llama_cpp.our_perplexity(smol, PROSE, 512, 4)
    print(f"{kind}: perplexity {theirs:.4f} in llama.cpp, {ours:.4f} here")
    assert theirs == pytest.approx(ours, rel=0.01)
