"""The vLLM plug-in: the load format `restride`, and the weight-transfer backend `restride`.

vLLM calls `register` in each of its processes. Nothing imports vLLM before that, so the subclasses of its classes are
defined in functions.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from restride.errors import Error, InputError, sanitize
from restride.integrations.follower import Follower, FollowerSettings, Tensors, parse_settings
from restride.reasons import Reason

NAME = "restride"
# vLLM prints only the loggers under its own name.
_log = logging.getLogger("vllm.restride")
# A worker serves one model. vLLM makes its loaders and its backend apart, and they meet here.
_follower: Follower | None = None


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        loader, engine = _loader_class(), _engine_class()
    except ImportError as error:  # vLLM loads every installed plug-in, and an exception here would stop it.
        _log.warning("Restride's plug-in is off, because it does not fit this release of vLLM: %s", error)
        return
    register_model_loader(NAME)(loader)
    with suppress(ValueError):  # It is already registered.
        WeightTransferEngineFactory.register_engine(NAME, engine)


def _loader_class() -> type:
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    class RestrideModelLoader(DefaultModelLoader):  # type: ignore[misc]
        def __init__(self, load_config: Any) -> None:
            given = dict(load_config.model_loader_extra_config)
            vllms_own = {"enable_weights_track": given.pop("enable_weights_track", True)}
            self._settings = parse_settings("--model-loader-extra-config", given)
            super().__init__(replace(load_config, model_loader_extra_config=vllms_own))

        def download_model(self, model_config: Any) -> None:
            """The ranks fetch as they load, when they can agree on a version."""

        def load_weights(self, model: Any, model_config: Any) -> None:
            global _follower
            _check_is_one_checkpoint(model, model_config)
            self.counter_before_loading_weights = time.perf_counter()
            _follower = Follower(_with_dtype(self._settings, model, model_config.dtype), _gather)
            super().load_weights(model, model_config)
            _log.info("Loaded %s@%d", _follower.name, _follower.version)
            if getattr(get_current_vllm_config().weight_transfer_config, "backend", None) != NAME:
                _follower.release()

        def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
            """vLLM also calls this to reload a running model, which must keep its version if the tag has moved.

            It is no generator, because a fetch must fail before vLLM takes the model apart.
            """
            return iter(_current_follower().tensors().items())

        def track_weights_loading(self, model: Any, loaded_weights: set[str] | None, quantized: bool = False) -> None:
            """The config and the weights come from two places. vLLM's lenient check would miss a whole linear layer."""
            try:
                super().track_weights_loading(model, loaded_weights, quantized=True)
            except ValueError as error:
                raise InputError(
                    Reason.TARGET_MISMATCH,
                    f"{self._settings.name} does not fill the model that vLLM has built. {sanitize(error)}. Serve a "
                    "folder with the config of these tensors, quantized or not as they are, and no weights of its own.",
                ) from None

    return RestrideModelLoader


def _check_is_one_checkpoint(model: Any, model_config: Any) -> None:
    if model_config.runner_type == "draft":
        raise InputError(
            Reason.INVALID_ARGUMENT,
            "the load format restride loads the served model, and not a draft model. "
            'Add "draft_load_config": {"load_format": "auto"} to --speculative-config.',
        )
    if getattr(model, "secondary_weights", None):
        raise InputError(
            Reason.INVALID_ARGUMENT,
            f"{type(model).__name__} loads several checkpoints, but the load format restride gives it only one.",
        )


def _with_dtype(settings: FollowerSettings, model: Any, dtype: Any) -> FollowerSettings:
    """Has the store cast to the engine's dtype, unless the engine keeps some weights in another, as it may a router's.

    The buffers of one element are the attention's own scales, which are float32 in every model.
    """
    tensors = [*model.parameters(), *(tensor for tensor in model.state_dict().values() if tensor.numel() > 1)]
    is_uniform = all(tensor.dtype == dtype for tensor in tensors if tensor.is_floating_point())
    if not is_uniform or settings.options.keys() & {"dtype", "recipe"}:
        return settings
    return replace(settings, options={**settings.options, "dtype": dtype})


def _current_follower() -> Follower:
    if _follower is None:
        raise InputError(
            Reason.INVALID_ARGUMENT,
            "the weight-transfer backend restride updates the model that the load format restride has loaded. "
            "Add --load-format restride and --model-loader-extra-config.",
        )
    return _follower


def _gather(value: Any) -> list[Any]:
    import torch
    from vllm.distributed import get_world_group

    world = get_world_group()
    values = [value] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=world.cpu_group)
    return values


def _engine_class() -> type:
    from vllm.distributed.weight_transfer.base import WeightTransferEngine

    class RestrideWeightTransferEngine(WeightTransferEngine):  # type: ignore[misc]
        """The whole update happens in `update_weights`.

        vLLM's own backends take the model apart in `start_weight_update`, and then it cannot serve if a fetch fails.
        """

        supports_draft_weight_update = False

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._follower = _current_follower()
            _report_failures_once(self.parallel_config)

        def parse_init_info(self, init_dict: dict[str, Any]) -> None:
            pass

        def init_transfer_engine(self, init_info: Any) -> None:
            pass

        def start_weight_update(self) -> None:
            pass

        def update_weights(self, update_info: Any) -> None:
            self.receive_weights(update_info)

        def receive_weights(self, update_info: Any) -> None:
            self._follower.update(update_info, partial(_reload, self.model, self.model_config))
            _log.info("Updated to %s@%d", self._follower.name, self._follower.version)

        def finish_weight_update(self) -> None:
            pass

        def shutdown(self) -> None:
            self._follower.release()

    return RestrideWeightTransferEngine


def _reload(model: Any, model_config: Any, tensors: Tensors) -> None:
    import torch
    from vllm.model_executor.model_loader.reload import layerwise
    from vllm.platforms import current_platform

    with _repacking_on_cpu(model) if current_platform.is_cpu() else nullcontext():
        try:
            layerwise.initialize_layerwise_reload(model)
            model.load_weights(iter(tensors.items()))
            layerwise.finalize_layerwise_reload(model, model_config)
        except Exception:
            # Layers that wait for more tensors forget what they have, so that finalizing restores their parameters.
            for layer in model.modules():
                waiting = layerwise.get_layerwise_info(layer)
                waiting.loaded_weights, waiting.load_numel = [], 0
            layerwise.finalize_layerwise_reload(model, model_config)
            raise
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


@contextmanager
def _repacking_on_cpu(model: Any) -> Iterator[None]:
    """vLLM's kernels for CPUs read repacked weights. Its reload skips two kinds, and would compute wrong results.

    Experts are repacked only when their kernel is made, and a tied head, which loads nothing, keeps its old copy.
    """
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

    for layer in model.modules():
        if isinstance(getattr(layer, "quant_method", None), UnquantizedFusedMoEMethod):
            layer.quant_method.moe_kernel = None
    yield
    for layer in model.modules():
        if isinstance(layer, ParallelLMHead) and isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
            layer.quant_method.process_weights_after_loading(layer)


def _report_failures_once(parallel_config: Any) -> None:
    """Leaves it to an executor's last worker to report a step of an update that has failed on all.

    The executor reads its workers' replies in order, and stops at the first failure. It would take the unread replies
    for those of later calls. The error must still pass through the worker's own method, which ends the update.
    """
    from vllm.distributed import get_world_group
    from vllm.utils.import_utils import resolve_obj_by_qualname

    is_last = (get_world_group().rank + 1) % parallel_config.world_size == 0
    if not is_last and parallel_config.distributed_executor_backend != "external_launcher":
        worker = resolve_obj_by_qualname(parallel_config.worker_cls)
        for name in "start_weight_update", "update_weights", "finish_weight_update":
            setattr(worker, name, _logging_failures(getattr(worker, name)))


def _logging_failures(method: Callable[..., None]) -> Callable[..., None]:
    @wraps(method)
    def logged(*args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except (Error, RuntimeError):  # The second is vLLM's, for steps out of order.
            _log.exception("%s failed", method.__name__)

    return logged
