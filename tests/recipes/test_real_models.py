"""Plans for published checkpoints and for whole model families, against the classes of their modules."""

import json
import struct

import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
import transformers

from examples import resnet18_mlx
from restride.formats.onnx.format import read_onnx
from tests.recipes.plans import misplanned, plan, roles_of, shapes_of

PRESETS = ["flax", "mlx"]
CHECKPOINTS = {
    "distilbert/distilgpt2": "GPT2LMHeadModel",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "google-bert/bert-base-uncased": "BertForPreTraining",
    "facebook/wav2vec2-base-960h": "Wav2Vec2ForCTC",
}
# Each has a trap: GPT-2's names on Linear, no biases, tables with odd names, upsamplers, masks or stacked experts.
FAMILIES = """
    GPTBigCodeForCausalLM GPTNeoForCausalLM OpenAIGPTLMHeadModel GPTNeoXForCausalLM LlamaForCausalLM MambaForCausalLM
    T5ForConditionalGeneration RwkvForCausalLM CTRLLMHeadModel LayoutLMv3Model CLIPModel SwinForImageClassification
    ConvNextForImageClassification MobileNetV2ForImageClassification SegformerForSemanticSegmentation SamModel
    DPTForDepthEstimation BeitForSemanticSegmentation VideoMAEForPreTraining SpeechT5ForTextToSpeech SpeechT5HifiGan
    VitsModel DacModel Wav2Vec2ConformerForCTC
""".split()  # noqa: SIM905
SETTINGS = {
    "BeitForSemanticSegmentation": {"out_indices": [3, 5, 7, 11]},
    "Wav2Vec2ConformerForCTC": {"vocab_size": 32},
}


def published_shapes(repository):
    """From the file's header alone."""
    (file,) = huggingface_hub.get_safetensors_metadata(repository).files_metadata.values()
    return {name: tuple(tensor.shape) for name, tensor in file.tensors.items()}


def roles_by_loading(model_class, config_text, shapes, folder):
    """transformers renames tensors as it loads them. So mark each in a sparse file, and see where the marks land."""
    ends = np.cumsum([4 * np.prod(shape, dtype=int) for shape in shapes.values()]).tolist()
    spans = list(zip([0, *ends], ends, strict=False))
    entries = [
        {"dtype": "F32", "shape": shape, "data_offsets": span}
        for shape, span in zip(shapes.values(), spans, strict=True)
    ]
    header = json.dumps({"__metadata__": {"format": "pt"}, **dict(zip(shapes, entries, strict=True))}).encode()
    header += b" " * (-len(header) % 8)
    marks = {1000.0 + number: name for number, name in enumerate(shapes)}
    (folder / "config.json").write_text(config_text)
    with open(folder / "model.safetensors", "wb") as file:
        start = file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(start + ends[-1])
        for mark, (begin, _) in zip(marks, spans, strict=True):
            file.seek(start + begin)
            file.write(struct.pack("<f", mark))
    model = model_class.from_pretrained(folder)
    roles, by_class = {}, roles_of(model)
    for name, tensor in model.state_dict().items():
        # Of two tied modules, the embedding comes first, and is the one that the file names.
        roles.setdefault(marks.get(tensor.flatten()[0].item()), by_class[name])
    unloaded = set(shapes) - set(roles)
    assert all(name.endswith(".attn.bias") for name in unloaded), "only GPT-2's masks have no module"
    return roles | dict.fromkeys(unloaded, "other")


@pytest.mark.real_model
@pytest.mark.parametrize("repository", CHECKPOINTS)
def test_a_published_checkpoint_needs_no_rule(hub, tmp_path, repository):
    config = hub(repository, "config.json").read_text()
    shapes = published_shapes(repository)
    roles = roles_by_loading(getattr(transformers, CHECKPOINTS[repository]), config, shapes, tmp_path)
    assert set(roles.values()) > {"other"}
    for preset in PRESETS:
        assert misplanned(plan(shapes, preset, config=config), shapes, roles, preset) == []
        assert misplanned(plan(shapes, preset), shapes, roles, preset) == []


@pytest.mark.real_model
def test_resnet18_needs_no_rule(hub):
    config = hub(resnet18_mlx.MODEL, "config.json").read_text()
    shapes, model = published_shapes(resnet18_mlx.MODEL), resnet18_mlx.TorchResNet18()
    model.load_state_dict({name: torch.zeros(shape) for name, shape in shapes.items()}, strict=True)
    for preset in PRESETS:
        assert misplanned(plan(shapes, preset, config=config), shapes, roles_of(model), preset) == []
    blocked = [each.transform.target_layout for each in plan(shapes, "onednn-16").values() if each.transform]
    assert blocked == ["OIHW16i16o"] * 20


@pytest.mark.real_model
def test_resnet18_gives_pytorchs_logits_in_mlx(hub, capsys):
    hub(resnet18_mlx.MODEL, "model.safetensors")
    resnet18_mlx.main()
    assert "agree on all 1000 logits" in capsys.readouterr().out


@pytest.mark.real_model
def test_distilgpt2s_masks_are_no_convolutions(hub):
    config = hub("distilbert/distilgpt2", "config.json").read_text()
    shapes = published_shapes("distilbert/distilgpt2")
    assert any(len(shape) == 4 for shape in shapes.values())
    assert not any(each.transform for each in plan(shapes, "channels-last", config=config).values())


@pytest.mark.real_model
def test_minilm_in_onnx_needs_no_rule(hub):
    path = hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    source = read_onnx(path)
    shapes = {tensor.name: tensor.shape for tensor in source.tensors}
    # The exporter stores each Linear's weight transposed, under a name of its own making.
    matrices = {each.name for each in onnx.load(path).graph.initializer if len(each.dims) == 2}
    roles = {name: "dense_io" if name in matrices and "embeddings" not in name else "other" for name in shapes}
    assert list(roles.values()).count("dense_io") == 6 * 6
    for preset in PRESETS:
        assert misplanned(plan(shapes, preset, graph=source.graph), shapes, roles, preset) == []


def on_meta(class_name, **settings):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**settings)
    with torch.device("meta"):
        return model_class(config), config.to_json_string(use_diff=False)


@pytest.mark.parametrize("class_name", FAMILIES)
def test_another_family_needs_no_rule(class_name):
    model, config = on_meta(class_name, **SETTINGS.get(class_name, {}))
    shapes, roles = shapes_of(model), roles_of(model)
    for preset in PRESETS:
        assert misplanned(plan(shapes, preset, config=config), shapes, roles, preset) == []


@pytest.mark.parametrize("class_name", ["RegNetModel", "MobileNetV2Model", "SqueezeBertModel", "Data2VecAudioModel"])
def test_groups_are_those_of_the_modules(class_name):
    model, config = on_meta(class_name)
    decisions = plan(shapes_of(model), "onednn-8", config=config)
    expected = {f"{name}.weight": each.groups for name, each in model.named_modules() if hasattr(each, "transposed")}
    assert max(expected.values()) > 1
    assert {name: decisions[name].transform.sizes.get("G", 1) for name in expected} == expected
