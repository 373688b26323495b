"""An extension of vLLM's workers, through which check_vllm.py makes the first rank fail as it loads."""

from itertools import islice


class Faults:
    def fail_next_load(self, after_tensors):
        if self.rank != 0:
            return
        model = self.model_runner.get_model()

        def some(weights):
            yield from islice(weights, int(after_tensors))
            raise MemoryError("the device is full")

        def load_weights(weights):
            del model.load_weights
            return model.load_weights(some(weights))

        model.load_weights = load_weights
