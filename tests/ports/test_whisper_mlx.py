"""`whisper-mlx`, in mlx-whisper's own loader."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten
from mlx_whisper.decoding import DecodingOptions
from mlx_whisper.load_models import load_model
from mlx_whisper.whisper import Whisper
from transformers import WhisperConfig, WhisperForConditionalGeneration

from tests.ports.checkpoints import (
    assert_close,
    assert_equal,
    perturbed,
    randomized,
    read_weights,
    real,
)

RECIPE = "whisper-mlx"
WHISPER_TINY = "openai/whisper-tiny"
TOKENS = np.array([[1, 17, 88, 3, 41, 64]])


def random_whisper():
    """Like a distilled large-v3, it has 128 mel bins and a shallow decoder. No two of its sizes are equal."""
    config = WhisperConfig(
        vocab_size=96,
        num_mel_bins=128,
        d_model=24,
        encoder_layers=11,
        encoder_attention_heads=4,
        encoder_ffn_dim=96,
        max_source_positions=20,
        decoder_layers=2,
        decoder_attention_heads=3,
        decoder_ffn_dim=96,
        max_target_positions=16,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    )
    return randomized(WhisperForConditionalGeneration(config))


@pytest.fixture(scope="module", params=["random", real(WHISPER_TINY)])
def original(request, download, tmp_path_factory):
    if request.param == WHISPER_TINY:
        return download(WHISPER_TINY)
    random_whisper().save_pretrained(folder := tmp_path_factory.mktemp("whisper"))
    return folder


def spectrogram(dimensions):
    return np.random.default_rng(0).uniform(-1, 1, (1, 2 * dimensions.n_audio_ctx, dimensions.n_mels)).astype("f4")


def weights_of(model):
    """alignment_heads is a table of indices that the model makes for itself."""
    return {name: each for name, each in tree_flatten(model.parameters()) if name != "alignment_heads"}


@torch.no_grad()
def test_the_loader_opens_the_folder_and_gives_the_logits_of_transformers(prepare, original):
    model = load_model(str(prepare(RECIPE, original)))
    mel = spectrogram(model.dims)
    expected = WhisperForConditionalGeneration.from_pretrained(original)(
        torch.from_numpy(mel).mT, decoder_input_ids=torch.from_numpy(TOKENS)
    )
    # A published checkpoint stores its sinusoids rounded to float16, and mlx-whisper computes them in float32.
    assert_close(torch.from_numpy(np.array(model(mx.array(mel), mx.array(TOKENS)))), expected.logits, tolerance=1e-3)


def test_the_result_has_every_weight_of_a_new_model(prepare, original):
    """The loader itself does not notice a weight that is missing or misshapen."""
    folder = prepare(RECIPE, original)
    expected = weights_of(Whisper(load_model(str(folder)).dims))
    assert {name: each.shape for name, each in read_weights(folder).items()} == {
        name: each.shape for name, each in expected.items()
    }


def test_trained_weights_go_back(prepare, assert_reverses, original, tmp_path):
    model = load_model(str(prepare(RECIPE, original)))
    model.load_weights(list(perturbed(weights_of(model)).items()), strict=False)
    model.save_weights(str(trained := tmp_path / "trained.safetensors"))
    sinusoids = "model.encoder.embed_positions.weight"
    assert_reverses(RECIPE, [trained], original, dropped=[sinusoids], warning="drops alignment_heads")


def test_a_model_in_memory_gives_the_same_weights_as_its_checkpoint(prepare, embedded, tmp_path):
    model = random_whisper()
    model.save_pretrained(tmp_path / "original")
    assert_equal(embedded.convert(model, recipe=RECIPE), read_weights(prepare(RECIPE, tmp_path / "original")))


def test_a_bare_whisper_model_gives_the_same_weights(embedded):
    model = random_whisper()
    with pytest.warns(UserWarning, match="model"):
        assert_equal(embedded.convert(model.model, recipe=RECIPE), embedded.convert(model, recipe=RECIPE))


@pytest.mark.real_model
def test_a_float16_folder_decodes_with_the_default_options(prepare, download):
    def tokens(dtype):
        model = load_model(str(prepare(RECIPE, download(WHISPER_TINY), "--dtype", dtype)), getattr(mx, dtype))
        options = DecodingOptions(language="en", sample_len=4, fp16=dtype == "float16")
        return model.decode(mx.array(spectrogram(model.dims)), options)[0].tokens

    assert tokens("float16") == tokens("float32") != []
