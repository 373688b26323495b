"""The layers of well-known kinds of model, under the names that their usual code gives them."""

from itertools import pairwise

from torch import nn
from torch.nn.utils import parametrizations


def named(**parts):
    model = nn.Module()
    for name, part in parts.items():
        setattr(model, name, nn.Sequential(*part) if isinstance(part, list) else part)
    return model


def conv(inputs, outputs, window=1, groups=1, bias=False):
    return nn.Conv2d(inputs, outputs, window, groups=groups, bias=bias)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def normed(layer):
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU())


def lenet():
    return named(conv1=nn.Conv2d(1, 32, 3), conv2=nn.Conv2d(32, 64, 3), fc1=nn.Linear(9216, 128), fc2=linear(128, 10))


def vgg():
    features = [part for i, o in pairwise([3, 64, 64, 128, 128]) for part in (nn.Conv2d(i, o, 3), nn.ReLU())]
    return named(features=features, classifier=[nn.Linear(6272, 512), nn.Linear(512, 512), nn.Linear(512, 10)])


def numbered_cnn():
    convolutions = [part for i, o in pairwise([1, 16, 16, 32, 32]) for part in (nn.Conv2d(i, o, 3), nn.ReLU())]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(800, 10))


def numbered_cnn_with_norms():
    return nn.Sequential(*(normed(conv(i, o, 3)) for i, o in pairwise([3, 16, 16, 32])), nn.Linear(32, 10))


def numbered_mlp():
    return nn.Sequential(linear(20, 64), nn.ReLU(), linear(64, 64), nn.ReLU(), linear(64, 3))


def numbered_text_classifier():
    return nn.Sequential(nn.Embedding(1000, 32), nn.Linear(32, 16), nn.Linear(16, 2))


def resnext():
    def block(i, width, o):
        parts = {"conv1": conv(i, width), "conv2": conv(width, width, 3, 32), "conv3": conv(width, o)}
        norms = {f"bn{n}": nn.BatchNorm2d(parts[f"conv{n}"].out_channels) for n in (1, 2, 3)}
        return named(**parts, **norms, downsample=normed(conv(i, o)))

    stages = {f"layer{n + 1}": [block(128 << n if n else 64, 128 << n, 256 << n)] for n in range(4)}
    return named(conv1=conv(3, 64, 7), bn1=nn.BatchNorm2d(64), **stages, fc=nn.Linear(2048, 10))


def densenet():
    def layer(i):
        return named(norm1=nn.BatchNorm2d(i), conv1=conv(i, 128), norm2=nn.BatchNorm2d(128), conv2=conv(128, 32, 3))

    block = named(**{f"denselayer{n + 1}": layer(64 + 32 * n) for n in range(6)})
    transition = named(norm=nn.BatchNorm2d(256), conv=conv(256, 128))
    return named(features=named(conv0=conv(3, 64, 7), norm0=nn.BatchNorm2d(64), block1=block, transition1=transition))


def mobilenet():
    def block(i, o):
        return named(conv=[normed(conv(i, 6 * i)), normed(conv(6 * i, 6 * i, 3, 6 * i)), *normed(conv(6 * i, o))])

    return named(features=[normed(conv(3, 16, 3)), block(16, 24), block(24, 32)], classifier=[nn.Linear(32, 10)])


def efficientnet():
    def block(i, o):
        se = named(conv_reduce=conv(6 * i, i // 4, bias=True), conv_expand=conv(i // 4, 6 * i, bias=True))
        return named(conv_pw=conv(i, 6 * i), conv_dw=conv(6 * i, 6 * i, 5, 6 * i), se=se, conv_pwl=conv(6 * i, o))

    return named(conv_stem=conv(3, 16, 3), blocks=[block(16, 24), block(24, 40)], conv_head=conv(40, 1280))


def convnext():
    def block(c):
        return named(block=[conv(c, c, 7, c, True), nn.LayerNorm(c), nn.Linear(c, 4 * c), nn.Linear(4 * c, c)])

    stem, down = nn.Sequential(conv(3, 96, 4, bias=True)), nn.Sequential(nn.LayerNorm(96), conv(96, 192, 2, bias=True))
    return named(features=[stem, nn.Sequential(block(96)), down, nn.Sequential(block(192))])


def vision_transformer():
    block = named(attn=named(qkv=linear(48, 144), proj=nn.Linear(48, 48)), mlp=named(fc1=nn.Linear(48, 192)))
    table = nn.Parameter(nn.Embedding(197, 48).weight[None])
    return named(pos_embed=table, patch_embed=named(proj=conv(3, 48, 16)), blocks=[block], head=nn.Linear(48, 10))


def clip():
    def parameter(*shape):
        return nn.Parameter(nn.Linear(*shape).weight)

    block = named(attn=nn.MultiheadAttention(64, 4), mlp=named(c_fc=nn.Linear(64, 256), c_proj=nn.Linear(256, 64)))
    visual = named(conv1=conv(3, 64, 32), proj=parameter(32, 64), transformer=named(resblocks=[block]))
    return named(visual=visual, token_embedding=nn.Embedding(999, 64), positional_embedding=parameter(64, 77))


def yolo():
    def unit(i, o, window=1):
        return named(conv=conv(i, o, window), bn=nn.BatchNorm2d(o))

    block = named(
        cv1=unit(64, 32), cv2=unit(64, 32), cv3=unit(64, 64), m=[named(cv1=unit(32, 32), cv2=unit(32, 32, 3))]
    )
    return named(model=[unit(3, 32, 6), unit(32, 64, 3), block, named(m=[conv(64, 255, bias=True)])])


def unet():
    def double(i, o):
        return named(double_conv=[*normed(conv(i, o, 3)), *normed(conv(o, o, 3))])

    downs = {f"down{n}": named(maxpool_conv=[nn.MaxPool2d(2), double(32 << n, 64 << n)]) for n in (1, 2)}
    ups = {
        f"up{n}": named(up=nn.ConvTranspose2d(c, c // 2, 2), conv=double(c, c // 2)) for n, c in [(1, 256), (2, 128)]
    }
    return named(inc=double(3, 64), **downs, **ups, outc=named(conv=nn.Conv2d(64, 2, 1)))


def autoencoder():
    encoder = [nn.Conv2d(i, o, 4) for i, o in pairwise([3, 32, 32, 64])]
    return named(encoder=encoder, decoder=[nn.ConvTranspose2d(i, o, 4) for i, o in pairwise([64, 32, 32, 3])])


def dcgan_generator():
    hidden = [
        part for i, o in pairwise([100, 256, 128, 64]) for part in normed(nn.ConvTranspose2d(i, o, 4, bias=False))
    ]
    return named(main=[*hidden, nn.ConvTranspose2d(64, 3, 4, bias=False)])


def dcgan_discriminator():
    hidden = [part for i, o in pairwise([64, 128, 256]) for part in normed(conv(i, o, 4))]
    return named(main=[conv(3, 64, 4), nn.LeakyReLU(), *hidden, conv(256, 1, 4)])


def cyclegan():
    block = named(conv_block=[nn.Conv2d(128, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3)])
    down = [nn.Conv2d(3, 64, 7), nn.Conv2d(64, 128, 3)]
    return named(model=[*down, block, nn.ConvTranspose2d(128, 64, 3), nn.Conv2d(64, 3, 7)])


def pose_estimator():
    layers = [part for i in (512, 256, 256) for part in normed(nn.ConvTranspose2d(i, 256, 4, bias=False))]
    return named(conv1=conv(3, 512, 7), deconv_layers=layers, final_layer=nn.Conv2d(256, 17, 1))


def super_resolution():
    block = named(rdb1=named(**{f"conv{n + 1}": nn.Conv2d(64 + 32 * n, 64 if n == 4 else 32, 3) for n in range(5)}))
    tail = {name: nn.Conv2d(64, 64, 3) for name in ("conv_body", "conv_up1", "conv_up2", "conv_hr")}
    return named(conv_first=nn.Conv2d(3, 64, 3), body=[block], **tail, conv_last=nn.Conv2d(64, 3, 3))


def hifigan():
    def wrapped(kind, i, o, window):
        return parametrizations.weight_norm(kind(i, o, window))

    ups = [wrapped(nn.ConvTranspose1d, c, c // 2, window) for c, window in [(128, 16), (64, 4)]]
    blocks = [named(convs1=[wrapped(nn.Conv1d, c, c, 3)], convs2=[wrapped(nn.Conv1d, c, c, 11)]) for c in (64, 32)]
    first, last = wrapped(nn.Conv1d, 80, 128, 7), wrapped(nn.Conv1d, 32, 1, 7)
    return named(conv_pre=first, ups=ups, resblocks=blocks, conv_post=last)


def video_resnet():
    def unit(i, o):
        return [nn.Conv3d(i, o, 3, bias=False), nn.BatchNorm3d(o)]

    return named(stem=unit(3, 64), layer1=[named(conv1=unit(64, 64), conv2=unit(64, 64))], fc=nn.Linear(64, 400))


def acoustic_model():
    layers = [(1, 250, 250), (250, 250, 48), (250, 250, 7), (250, 2000, 32), (2000, 40, 1)]
    return named(model=[nn.Conv1d(*layer) for layer in layers])


def text_cnn():
    convs = [nn.Conv2d(1, 100, (window, 128)) for window in (3, 4, 5)]
    return named(embed=nn.Embedding(5000, 128), convs=convs, fc1=nn.Linear(300, 2))


def lstm_language_model():
    return named(encoder=nn.Embedding(999, 20), rnn=nn.LSTM(20, 20, 2, bidirectional=True), decoder=nn.Linear(40, 999))


def torch_transformer():
    tables = {"src_tok_emb": named(embedding=nn.Embedding(99, 32)), "pos_emb": nn.Embedding(32, 32)}
    return named(transformer=nn.Transformer(32, 4, 1, 1, 64, batch_first=True), generator=nn.Linear(32, 99), **tables)


def nanogpt():
    attn = named(c_attn=linear(64, 192), c_proj=linear(64, 64))
    block = named(attn=attn, mlp=named(c_fc=linear(64, 256), c_proj=linear(256, 64)))
    return named(wte=nn.Embedding(999, 64), wpe=nn.Embedding(64, 64), h=[block], lm_head=linear(64, 999))


def llama():
    attention = named(**{name: linear(64, 64) for name in ("wq", "wk", "wv", "wo")})
    block = named(attention=attention, feed_forward=named(w1=linear(64, 99), w2=linear(99, 64), w3=linear(64, 99)))
    return named(tok_embeddings=nn.Embedding(999, 64), layers=[block], output=linear(64, 999))


def recommender():
    tables = {name: nn.Embedding(500, 16) for name in ("user_embedding", "item_emb", "embed_user_MLP", "user_factors")}
    return named(**tables, layers=[nn.Linear(32, 16), nn.Linear(16, 1)])


def peft_lora():
    dense = named(lora_A=named(default=linear(64, 8)), lora_B=named(default=linear(8, 64)))
    kernel = named(lora_A=conv(32, 4, 3), lora_B=conv(4, 32))
    return named(q_proj=dense, c_attn=named(lora_A=linear(64, 8), lora_B=linear(8, 192)), conv1=kernel, pooler=dense)


def kohya_lora():
    dense = named(lora_down=linear(64, 8), lora_up=linear(8, 64))
    kernel = named(lora_down=conv(32, 4, 3), lora_up=conv(4, 32))
    return named(lora_te_text_model_encoder_layers_0_mlp_fc1=dense, lora_unet_up_blocks_0_resnets_0_conv1=kernel)


MODELS = [
    *(lenet, vgg, numbered_cnn, numbered_cnn_with_norms, numbered_mlp, numbered_text_classifier, resnext, densenet),
    *(mobilenet, efficientnet, convnext, vision_transformer, clip, yolo, unet, autoencoder, dcgan_generator),
    *(dcgan_discriminator, cyclegan, pose_estimator, super_resolution, hifigan, video_resnet, text_cnn),
    *(lstm_language_model, torch_transformer, nanogpt, llama, recommender, peft_lora, kohya_lora, acoustic_model),
]
