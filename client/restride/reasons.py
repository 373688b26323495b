"""The reasons that an error can have, by subject, each with its meaning and what to do.

After a change, run scripts/errors_page.py, which makes docs/errors.md from this file. A comment's first line becomes a
heading, and links are relative to docs/. A docstring names the gRPC status unless that is `INVALID_ARGUMENT`.
"""

from enum import StrEnum, auto


class Reason(StrEnum):
    """Why a call failed. Each member equals its own name as a string, and never changes."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name

    # Arguments and installation

    INVALID_ARGUMENT = auto()
    """An argument has the wrong Python type, is out of range, or does not go with another. For `apply`, the function's
    result has another shape or is not numbers, or the tensor holds a quantized layer's codes: add `dequantize`."""
    LIMIT_EXCEEDED = auto()
    """An input is past a fixed [limit](limits.md), such as a tensor's rank or size, or a graph's size or nesting. Split
    or reduce it."""
    NOT_A_TENSOR = auto()
    """A value supports neither DLPack, the buffer protocol nor `__array__`, or is sparse or nested. Give a dense
    array."""
    UNSUPPORTED_TENSOR = auto()
    """A tensor has no data of its own, or is not whole: it is sparse in a checkpoint, a DTensor where none is taken or
    with a `Partial` placement, or FSDP1's `ShardedTensor`. The message says how to gather or save it."""
    UNSUPPORTED_DTYPE = auto()
    """A dtype's name is unknown. Or the values are objects, strings, records, sequences or maps. Or the framework, the
    output's format or a fill operator lacks the dtype: cast the tensor, or use NumPy."""
    INVALID_SHAPE = auto()
    """A size is negative, or a codec's buffer has the wrong shape."""
    UNKNOWN_FRAMEWORK = auto()
    """`framework` is not `numpy`, `torch`, `jax` or `mlx`."""
    MISSING_DEPENDENCY = auto()
    """A source, a framework or a GGUF type needs another package. Run the install command in the message. Status
    `FAILED_PRECONDITION`."""
    ENGINE_NOT_INSTALLED = auto()
    """The call needs the engine, as `connect()` does with no address, and `convert` or `prepare` unless it is a dry
    run. But `restride-client` is installed alone, or has overwritten part of `restride`. Name a server, or
    [install](install.md) only `restride`. Status `FAILED_PRECONDITION`."""
    OUT_OF_MEMORY = auto()
    """The system refused memory, to the server or for the client's copy or result. A sparse or broadcast tensor may be
    too large to write out. On a server, lower `--memory-limit`. Status `RESOURCE_EXHAUSTED`."""
    CANCELLED = auto()
    """The caller stopped the call before it finished. Status `CANCELLED`."""
    CLIENT_CLOSED = auto()
    """A client or a publisher was used after `close()`. Make another. Status `FAILED_PRECONDITION`."""

    # Reading a model

    INVALID_SOURCE = auto()
    """The source is not a path, `hf:` is not followed by `owner/name`, or an `s3://` name is malformed. Or the model is
    on S3 in a format that is read only from a disk: download it first."""
    FILE_NOT_FOUND = auto()
    """A file does not exist: the source, a symbolic link's target, a rank's file, a Caffe2 model's init net, or a
    recipe whose name is no shipped recipe's either. Status `NOT_FOUND`."""
    READ_FAILED = auto()
    """The system could not read a file or list a folder. The message has its reason."""
    DOWNLOAD_FAILED = auto()
    """Hugging Face or S3 cannot be reached, or the [credentials](environment.md) are missing or refused, and no cache
    has the model. The status says whether to try again: `UNAVAILABLE` is worth a retry, while `PERMISSION_DENIED` (a
    gated or private model) and `NOT_FOUND` are not."""
    NOT_A_MODEL = auto()
    """The content is damaged or in no known format, a net's text doesn't parse, or a folder holds no model. Check the
    path."""
    LFS_POINTER = auto()
    """The file is a Git LFS pointer. Run `git lfs pull`."""
    TRUNCATED_FILE = auto()
    """A file, a chunk or an ONNX model's external data is empty or cut short. Get it again."""
    INVALID_FILE = auto()
    """A file is malformed. For example, an index is not valid JSON, an ONNX tensor's data doesn't match its shape, two
    initializers share a name, or a module's path or a symbolic link leads out of the model's folder. A checkpoint's
    chunks may overlap, disagree with the metadata, lie outside the folder, or have gone through a transform such as
    compression."""
    INVALID_CONFIG = auto()
    """A config, such as `config.json` or `modules.json`, is empty, is not valid UTF-8 or JSON, or is not an object.
    Repair it. Or it describes another model: give the right one with `config`."""
    AMBIGUOUS_SOURCE = auto()
    """A folder has several files that could be the model, or a checkpoint has several entries with layers. Name the
    file, or give `key`."""
    UNKNOWN_NAME = auto()
    """A checkpoint has no tensors under `key`, or a model to fill has no such tensor or dimension. The message offers
    names that exist."""
    PICKLE_NEEDS_CODE = auto()
    """A checkpoint's weights are in objects that only their own code can load. Save the `state_dict()` alone."""
    PARTIAL_CHECKPOINT = auto()
    """The source is only part of a model: one shard of several, one rank's file or share of an optimizer, or the empty
    placeholders of DeepSpeed ZeRO-3. Or a checkpoint's folder lacks its `.metadata`, or its ranks' files hold no
    DTensors. Name the whole folder, or gather the model. torch's `shard-*.safetensors` don't say how many ranks there
    were: save with `enable_consolidation=True`."""
    MISSING_SHARD = auto()
    """A shard, a chunk, a tensor that the index puts in a shard, or a rank for `reverse` is missing. Get all the files.
    If a file is missing, the status is `NOT_FOUND`."""
    SHARDS_MISMATCH = auto()
    """Shards are out of order, are given twice, disagree about a tensor, or come from different models, saves, versions
    or recipes. Use one whole set. Or the source of `shard` is one rank's shard already: shard the original."""
    REPLICAS_DIFFER = auto()
    """Copies of one tensor differ, between ranks or in a prepared file, so the original is ambiguous. Check that they
    are of one step. Or two different results go to tied tensors of `into`: untie them."""
    SOURCE_CHANGED = auto()
    """A file or a tensor was written to while it was being read. Try again once nothing writes to it. Status
    `ABORTED`."""
    EXTERNAL_DATA_MISSING = auto()
    """The file with an ONNX tensor's data is missing, or the model was given as bytes. Give the model's path."""
    EXTERNAL_DATA_OUTSIDE_FOLDER = auto()
    """An ONNX tensor's data lies outside the model's folder. Copy that file into the folder."""

    # Recipes and presets
    # A fault in a [recipe](recipes.md) is found before any data is read. The message names the rule and the tensor.

    INVALID_RECIPE = auto()
    """The file is empty or not TOML in UTF-8, a value has the wrong type, a key stands in the wrong table, a rule's
    keys do not go together, or a shard divides nothing."""
    UNKNOWN_RECIPE_KEY = auto()
    """A key is misspelled. The message offers the nearest."""
    UNKNOWN_PRESET = auto()
    """There is no such preset. The message offers the nearest."""
    UNKNOWN_ROLE = auto()
    """There is no such role. The message offers the nearest."""
    PRESET_CONFLICT = auto()
    """The recipe and the call name different presets. Give only one."""
    RULE_MATCHES_NOTHING = auto()
    """A rule, or a pattern of `apply`, matches no tensor, or only those that earlier rules take. Correct the pattern,
    put the rule first, or make it `optional`."""
    UNKNOWN_PLACEHOLDER = auto()
    """`rename` uses a `{name}` or a `*` that `match` lacks, or has other text in braces."""
    UNKNOWN_CONFIG_KEY = auto()
    """A size needs a key that the config lacks, or there is no config. Give one with `config`."""
    MISSING_PART = auto()
    """A join lacks a part, or a stack has a gap. Correct the pattern, or look for an earlier rule that takes the
    part."""
    UNEVEN_SHARD = auto()
    """The ranks cannot share an axis equally. Choose another number of ranks."""
    PADDING_HOLDS_DATA = auto()
    """A rule's `sizes` would drop values that are not padding. Correct the sizes. This one is found only when the data
    is read."""
    DUPLICATE_NAME = auto()
    """Two tensors have one name, before or after renaming, or one of the model's other files has the name that the
    weights would get. Rename one."""
    ROLE_UNDECIDED = auto()
    """The evidence allows roles that the preset treats differently, the preset cannot convert a GRU or a quantized
    layer by itself, or `quantize` cannot tell if a matrix is a linear layer's weight. Give the tensors a rule, or pass
    `module`."""
    UNSUPPORTED_BY_PRESET = auto()
    """The preset's framework has no such layer. Give the tensor a rule with `from` and `to`, or with `role =
    "other"`."""
    MODULE_MISMATCH = auto()
    """The layers of `module` have other names than the source's tensors. Pass the module whose `state_dict()` has those
    names."""
    INVALID_GRAPH = auto()
    """A `Graph` message has no format. Set its `format`."""

    # Quantizing and adapters

    UNKNOWN_QUANTIZATION = auto()
    """`quantize` names no format, or the source's format is not one that Restride decodes, such as bitsandbytes or
    Marlin. Or no config explains a quantized layer: pass the model's own with `config`."""
    INVALID_QUANTIZATION = auto()
    """Scales are missing, belong to no codes or don't fit the stated blocks, or a GPTQ model states the wrong version.
    Check that the config is the model's own. In a `Quantization`, a vector has the wrong length, or a zero point is no
    value of the dtype."""
    QUANTIZED_LAYER_CUT = auto()
    """A rule would part a quantized weight from its scales, or cut through a block. Cut between blocks, or add
    `dequantize` or `quantize`."""
    NOTHING_TO_QUANTIZE = auto()
    """A model-wide `quantize` would take no weight. The message says why."""
    NOT_FINITE = auto()
    """A weight that is encoded, folded or merged with an adapter, or a code or a scale that is decoded, is NaN or
    infinity. Try an earlier checkpoint."""
    UNSUPPORTED_ADAPTER = auto()
    """The adapter uses DoRA, `target_parameters`, aLoRA, trainable tokens, layer replication, another PEFT method, an
    initialization that changes the base (PiSSA, OLoRA, CorDA, LoftQ), or a pattern that could take too long to match.
    Merge it with peft. Or its layer is quantized: add `dequantize` or `quantize`."""
    ADAPTER_MISMATCH = auto()
    """The source lacks one of the adapter's layers, a shape or a rank differs, or an earlier conversion rearranged the
    layer. Give the adapter's own base model."""

    # Writing a result
    # A job that fails leaves no output file, and whatever was at its path is untouched.

    TARGET_MISMATCH = auto()
    """The result does not fit `like` or `into`, or `out` has other names or shapes or was packed from other tensors or
    with other options. With `reverse`, the source does not fit the recipe, or its manifest shows that another recipe
    made it. The message lists the differences."""
    REQUIREMENT_NOT_MET = auto()
    """The folder or GGUF file would not load as the right model: the source's config is not one that `[require]`
    allows, an adapter or further weights would not fit the result, or the quantized format's loaders could not read it.
    If you need only the tensors, write a `.safetensors` file."""
    OUT_NOT_WRITABLE = auto()
    """`out` or a tensor of `into` is read-only, or gives only copies of its values, as a module's `state_dict()` may.
    Give writable tensors."""
    DESTINATION_OVERLAPS = auto()
    """Two elements of `out` share a byte, as in a broadcast view. Or two tensors of `into` or `out` share memory
    without being tied, as `b` and `b.T` do. Give each its own memory."""
    OUTPUT_IS_SOURCE = auto()
    """The output would replace the recipe, the config, a file of the model to fill, or a source that `restore` cannot
    bring back. Or `into` maps a file that is being read. Choose another output."""
    OUTPUT_HAS_OTHER_FILES = auto()
    """The output folder holds files that Restride did not write, or that were changed since. Move them, or name another
    folder."""
    OUTPUT_HAS_OTHER_FORMAT = auto()
    """The output's name is that of a format that Restride doesn't write, or contradicts `format`. Or the output would
    replace a file of another format. Choose another name."""
    UNKNOWN_FORMAT = auto()
    """`format` is not `safetensors`, `bundle`, `pytorch`, `gguf` or `folder`."""
    CANNOT_WRITE = auto()
    """The output cannot be written, or its parent is missing. A model folder cannot replace a file, the current folder
    or a mount point. An `.npz` file cannot hold every name of an input: call `fill_inputs` instead."""
    DISK_FULL = auto()
    """There is no room for an output, a temporary file, the store or its cache. Free some space. Status
    `RESOURCE_EXHAUSTED`."""
    RESERVED_NAME = auto()
    """A tensor is named `__metadata__`, which the safetensors format reserves. Rename it with a rule."""
    UNKNOWN_PRE_TOKENIZER = auto()
    """Restride cannot describe this tokenizer in a [GGUF](gguf.md) file. Give `tokenizer.ggml.pre` in the recipe, or a
    GGUF file as `like`."""

    # Restoring and verifying

    NOT_PREPARED = auto()
    """`restore` or `verify` got a file with no manifest. Only `prepare` writes one."""
    NOT_REVERSIBLE = auto()
    """`restore`, `reverse` or `split` would have to undo a step that lost information. The message says what was
    lost."""
    NEWER_FORMAT = auto()
    """A newer Restride wrote the file, the manifest or the store's record. Upgrade this one."""
    DAMAGED_MANIFEST = auto()
    """The manifest does not match its digest, contradicts itself, or contradicts the rest of the header. Get or prepare
    the file again. Status `DATA_LOSS`."""
    DAMAGED_TENSOR = auto()
    """A tensor in a file, in the store or in transit does not match its digest. Get or publish it again. Status
    `DATA_LOSS`."""
    DAMAGED_PADDING = auto()
    """Padding holds something other than spaces in the header, or zeros in the data. Get the file again. Status
    `DATA_LOSS`."""
    DAMAGED_FOLDER = auto()
    """`verify` found the tensors intact, but the config or a copied file is changed or missing. Status `DATA_LOSS`."""

    # Layouts, shapes and casts
    # These come from the [layout calls](layouts.md), and from a recipe's rules.

    INVALID_LAYOUT = auto()
    """The text is outside the grammar of layouts."""
    RANK_MISMATCH = auto()
    """A layout, a role or a list of strides has another number of axes than the shape."""
    SHAPE_MISMATCH = auto()
    """A shape contradicts a block, a role or `sizes`, the parts of a join disagree, or `parts` do not add up. Or `out`,
    `scale` or `shift` has the wrong size. Or a rule's `quantize` takes a tensor that is no matrix, or that its blocks
    don't divide."""
    AXES_MISMATCH = auto()
    """A letter that only the source layout has is not of length 1."""
    LAYOUT_MISMATCH = auto()
    """A `Tensor`'s label or the source's manifest states another layout than the call or `from` does: convert the
    original instead. Or only one of `from` and `to` has a letter that is longer than 1. Or the preset cannot change a
    weight's stated layout: give it a rule."""
    SAME_LAYOUT = auto()
    """The two layouts are equal, and there is no cast. To copy, use `relayout`."""
    SIZES_NEEDED = auto()
    """A merged axis hides the size of two letters or more. Give them in `sizes`."""
    UNKNOWN_AXIS = auto()
    """`sizes`, `axis`, `flip` or a quantization names an axis that the tensor lacks."""
    DTYPE_MISMATCH = auto()
    """The parts of a join, a stack or a flat array have different dtypes, or `out` has another dtype than the
    result."""
    COUNT_MISMATCH = auto()
    """`out` has another number of elements than the source, a span is not as long as its part, or a flat array extends
    past its last part."""
    UNSUPPORTED_CAST = auto()
    """There is no [cast](layouts.md#casts) between the two dtypes. Or the tensor is quantized: use `dequantize`. Or a
    model-wide `dtype` has 8 bits, and would write codes with no scales: use `quantize`."""
    CAST_OVERFLOW = auto()
    """A finite value is too large for its dtype, after a cast, a merge or other arithmetic. Choose a wider dtype."""
    PACKED_DATA = auto()
    """The data has several elements to a byte. Unpack it to a byte each."""

    # Packs and flat arrays

    INVALID_ALIGNMENT = auto()
    """The alignment is not a power of two, or not a multiple of the item size."""
    INVALID_MANIFEST = auto()
    """The manifest's entries overlap, extend past their bucket, or contradict their shapes or parts."""
    BUCKET_MISMATCH = auto()
    """The buckets do not match the manifest in number, dtype or length."""
    INVALID_TIE = auto()
    """In an RPC, `tied_to` does not name an earlier, untied tensor of the same dtype and shape."""
    INVALID_OFFSETS = auto()
    """The offsets are not two non-negative integers per part."""
    OFFSETS_OVERLAP = auto()
    """A part begins before the previous one ends."""
    OFFSETS_OVERRUN = auto()
    """A part ends beyond the flat array."""
    NO_PARTS = auto()
    """The list of parts is empty."""

    # Devices

    INVALID_DEVICE = auto()
    """The text is not a device's name in that [dialect](devices.md)."""
    INVALID_DEVICE_INDEX = auto()
    """The index is below -1, is too high for the target, or contradicts the text."""
    INVALID_OPTION = auto()
    """The bytes are not a `DeviceOption`."""
    UNKNOWN_DEVICE_TYPE = auto()
    """The number is not a `DeviceType`."""
    UNKNOWN_DIALECT = auto()
    """There is no such dialect. The message lists them."""
    UNSUPPORTED_DEVICE = auto()
    """The device has no `DeviceType`, or the target has no name for it."""
    DEVICE_NOT_CPU = auto()
    """The tensor is on, or is labelled with, another device than the CPU. Copy it to the CPU."""
    DEVICE_MISMATCH = auto()
    """`target_device`, or the label of `out`, is not the CPU."""
    DEVICE_NEEDS_TORCH = auto()
    """A device was given with a framework other than torch. Pass `framework="torch"`."""
    DEVICE_UNAVAILABLE = auto()
    """torch could not move the tensors to the device. The message has torch's reason. Status `FAILED_PRECONDITION`."""

    # Filling inputs

    MISSING_SHAPE = auto()
    """A tensor to [fill](fillers.md), or the table that it indexes, has no shape. The message gives the flag that sets
    it."""
    INVALID_OVERRIDE = auto()
    """An option is malformed, doesn't fit the tensor's type, or would change a stored value."""
    CONTRADICTORY_CONSTRAINTS = auto()
    """No value or size suits both of two operators, or an operator and an option. The message names them."""
    NO_INPUTS = auto()
    """There is no model, or it has no inputs."""
    CYCLIC_GRAPH = auto()
    """An ONNX node depends on its own output."""
    NOT_A_FILL = auto()
    """An init net or a data net has an operator that is not one of the fills that Restride runs."""
    INVALID_OPERATOR = auto()
    """A fill operator's arguments or inputs are ones that Caffe2 would refuse."""

    # The store

    NO_STORE = auto()
    """The server or the client was started without a [store](store.md). Give it one. Status `FAILED_PRECONDITION`."""
    INVALID_STORE = auto()
    """The store is neither a folder nor `s3://bucket/prefix`, or it lacks hard links or conditional writes."""
    STORE_UNAVAILABLE = auto()
    """The store or the cache cannot be reached, read or written. The message has the cause. Status `UNAVAILABLE`."""
    STORE_AFTER_FORK = auto()
    """S3 was used in a forked child of a process that had used it. Start workers with the `spawn` method, or connect
    them to a server. Status `FAILED_PRECONDITION`."""
    INVALID_MODEL_NAME = auto()
    """The name is not valid. The message says what a name may hold."""
    MODEL_NOT_FOUND = auto()
    """The store lacks the model, the version or the tag. `restride list` shows what it has. Status `NOT_FOUND`."""
    INVALID_TARGET = auto()
    """A target names one device and not a type, two targets have the same type, or the targets cannot carry over to
    this version. Pass `targets`."""
    NO_TARGET = auto()
    """The version has targets, but none for this type of device. Pass a recipe or a preset, or leave out the device."""
    STALE_STEP = auto()
    """The step is not above that of the newest version with one. Stop the other trainer, or pass `force=True` to go
    back. Status `FAILED_PRECONDITION`."""
    VERSION_TAGGED = auto()
    """The version to delete has a tag. Move or remove the tag first. Status `FAILED_PRECONDITION`."""
    RANK_FAILED = auto()
    """Another rank stopped, failed, or did not join the publish in time. `versions` shows whether the version was made.
    Status `ABORTED`."""
    PUBLISH_EXPIRED = auto()
    """A publish took more than 12 hours, or a rank's part of it is gone. Publish again. Status `ABORTED`."""
    BASE_CHANGED = auto()
    """The version that a publish refers to is damaged or gone. Send the whole model. The SDK does so by itself, so only
    plain stubs see this. Status `ABORTED`."""
    FORM_CHANGED = auto()
    """A download was resumed on a replica that converts differently, as another release may. Fetch again, and run one
    release on every replica. Status `ABORTED`."""
    DAMAGED_STORE = auto()
    """A record or an object is missing or does not match its digest. Publish again, and delete the damaged versions.
    Status `DATA_LOSS`."""

    # Servers and connections

    INVALID_ADDRESS = auto()
    """An address is not `HOST:PORT`."""
    INVALID_TIMEOUT = auto()
    """A timeout is not above 0."""
    INVALID_TOKEN = auto()
    """The token is not printable ASCII, the server's token is only white space, the token file is empty or unreadable,
    or the server has only a read token."""
    INVALID_TLS = auto()
    """A certificate or a key is missing, is not PEM, or does not match the other."""
    CANNOT_LISTEN = auto()
    """The address is in use, or does not belong to this machine. Choose another. Status `FAILED_PRECONDITION`."""
    SERVER_UNAVAILABLE = auto()
    """No [server](server.md) answered, or it wants TLS or a client certificate. Check that it runs, and that both ends
    agree on TLS. Status `UNAVAILABLE`."""
    TLS_HANDSHAKE_FAILED = auto()
    """The server's certificate is not trusted or has another name, or the server has no TLS. Check the CA. Status
    `UNAVAILABLE`."""
    UNAUTHENTICATED = auto()
    """The token is missing or wrong. Set `RESTRIDE_TOKEN`. Status `UNAUTHENTICATED`."""
    PERMISSION_DENIED = auto()
    """The read token does not allow this call. Use the server's full token. Status `PERMISSION_DENIED`."""
    SERVER_DRAINING = auto()
    """The server is shutting down. Try again, as the SDK does by itself. Status `UNAVAILABLE`."""
    NOT_SERVING = auto()
    """`restride health` found a server that is shutting down, or cannot use its bucket. Status `UNAVAILABLE`."""
    SERVER_TOO_OLD = auto()
    """The server lacks a [feature](rpc.md#features) or an RPC that the call needs, or does not know one of its fields.
    Upgrade every replica. Status `UNIMPLEMENTED`."""
    SHARED_MEMORY_UNAVAILABLE = auto()
    """`shared_memory=True`, and there is none. Leave it unset, to fall back to a stream. Status
    `FAILED_PRECONDITION`."""
    MEMORY_LIMIT_EXCEEDED = auto()
    """The job or its plan can never fit in the server's budget or, for an embedded client, in the machine's memory.
    Send less in one call, or raise `--memory-limit`. Status `RESOURCE_EXHAUSTED`."""
    QUEUE_FULL = auto()
    """Too many calls wait, or those that wait have filled the memory. Try again later, raise the server's
    [limits](limits.md), or add a replica. Status `RESOURCE_EXHAUSTED`."""
    PEER_STALLED = auto()
    """The client stopped sending or reading for longer than `--stall-timeout`. Status `DEADLINE_EXCEEDED`."""
    DEADLINE_EXCEEDED = auto()
    """The call outlasted its timeout. Allow more time. Status `DEADLINE_EXCEEDED`."""
    UNEXPECTED_RESPONSE = auto()
    """The server's frames are inconsistent with each other or with the request. Status `DATA_LOSS`."""
    RPC_FAILED = auto()
    """Something other than Restride answered, such as a proxy that denies the call. The status is the one that it
    gave."""
    INTERNAL = auto()
    """A bug in the server. Its log has the traceback, under the request's id. Status `INTERNAL`."""

    # The wire protocol
    # These concern programs that make [the RPCs](rpc.md) with plain stubs.

    MALFORMED_MESSAGE = auto()
    """The bytes are not a valid message of the expected type, or no message was sent."""
    MALFORMED_EXCHANGE = auto()
    """A frame or a chunk is out of order, or the header has data or no operation."""
    DATA_SIZE_MISMATCH = auto()
    """The data's length, the shape, `size_bytes` and the end frame's count don't all agree."""
    VIEW_OUT_OF_BOUNDS = auto()
    """The strides and the offset leave the buffer."""
    INVALID_PLACEMENT = auto()
    """A placement names an unknown segment, or a buffer extends past its segment."""
    STREAM_TRUNCATED = auto()
    """A stream stopped before its end frame. Send it again. Status `ABORTED`."""
    REQUEST_TOO_LARGE = auto()
    """A request does not fit in one message. Use `Exchange`. Status `RESOURCE_EXHAUSTED`."""
    RESPONSE_TOO_LARGE = auto()
    """A unary call's result does not fit in one message. Use `Exchange`. Status `RESOURCE_EXHAUSTED`."""
