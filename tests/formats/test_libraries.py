"""Folders that other libraries saved, once cast or published and pulled, are the same model in those libraries.

The weights are rounded to float16 beforehand, so that the cast changes no value and the outputs must be equal.
"""

import importlib
import sys

import pytest
import torch

import restride

IDS = torch.tensor([[1, 5, 2]])
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 8}
CODE = {
    "layers.py": "import torch\n\ndef make(width):\n    return torch.nn.Embedding(8, width)\n",
    "settings.py": "import transformers\n\nclass Settings(transformers.PretrainedConfig):\n    model_type = 'own'\n",
    "net.py": """
import transformers
from .layers import make
from .settings import Settings

class Net(transformers.PreTrainedModel):
    config_class = Settings

    def __init__(self, config):
        super().__init__(config)
        self.table = make(4)
        self.post_init()

    def forward(self, ids):
        return self.table(ids)
""",
}


def rounded(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn_like(parameter).half())
    return model.eval()


@pytest.fixture(params=["cast", "pulled"])
def moved(request, tmp_path):
    """Gives what becomes of the folder tmp_path/source."""

    def move():
        source, out = tmp_path / "source", tmp_path / "out"
        (source / "secrets.json").write_text("{}")
        with restride.connect(store=tmp_path / "store") as client:
            if request.param == "cast":
                manifest = client.prepare(source, out, dtype="float16", max_file_size=500)
                assert manifest.losses
            else:
                client.publish("m", source)
                _, manifest = client.pull("m", out)
        assert "secrets.json" in manifest.file.left_out and not (out / "secrets.json").exists()
        return str(out)

    return move


def test_sentence_transformers_gives_the_same_embeddings(moved, tmp_path):
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(base := tmp_path / "base")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(base)
    modules = [Transformer(str(base)), Pooling(8, "max"), Dense(8, 4), Normalize()]
    model = rounded(SentenceTransformer(modules=modules, prompts={"q": "c "}, default_prompt_name="q", device="cpu"))
    model.save(str(tmp_path / "source"), create_model_card=False)

    out, texts = moved(), ["a b", "b"]
    expected = model.encode(texts)
    loaded = SentenceTransformer(out, device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32})
    assert (loaded.encode(texts) == expected).all()
    assert SentenceTransformer(out, device="cpu", local_files_only=True).encode(texts).shape == expected.shape


def test_peft_gives_the_same_logits(moved, tmp_path):
    import peft
    import transformers

    rounded(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))).save_pretrained(base := tmp_path / "base")
    config = peft.LoraConfig(r=8, target_modules="all-linear")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for name, layer in model.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            rounded(layer)
    model.save_pretrained(tmp_path / "source")

    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), moved())
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_diffusers_gives_the_same_sample(moved, tmp_path):
    from diffusers import AutoencoderKL

    model = rounded(AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, latent_channels=2))
    model.save_pretrained(tmp_path / "source")
    image = torch.randn(1, 3, 8, 8)
    loaded = AutoencoderKL.from_pretrained(moved(), torch_dtype=torch.float32)
    torch.testing.assert_close(loaded(image).sample, model(image).sample)


def test_a_model_with_its_own_code_gives_the_same_outputs(moved, tmp_path, monkeypatch):
    import transformers

    (package := tmp_path / "own_code").mkdir()
    for name, code in CODE.items():
        (package / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    try:
        net = importlib.import_module("own_code.net")
        net.Settings.register_for_auto_class()
        net.Net.register_for_auto_class("AutoModel")
        model = rounded(net.Net(net.Settings()))
        model.save_pretrained(tmp_path / "source")
        loaded = transformers.AutoModel.from_pretrained(moved(), trust_remote_code=True, dtype=torch.float32)
    finally:
        for name in [name for name in sys.modules if name.startswith(("own_code", "transformers_modules"))]:
            del sys.modules[name]
    assert torch.equal(loaded(IDS), model(IDS))
